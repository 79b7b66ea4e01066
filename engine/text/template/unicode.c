/* Classes and cases of characters. PCRE2 has the tables, and unlike libc's they ignore the locale. */
#include "engine/text/template/internal.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

struct unicode {
    pcre2_code *unprintable, *cased;
    pcre2_match_data *match;
};

/* PCRE2 owns nothing but this memory, so a failure may jump out of it. */
static void *take_memory(size_t n_bytes, void *render)
{
    return render_allocate(render, n_bytes);
}

static void leave_memory(void *memory, void *render)
{
    (void)memory, (void)render;
}

static pcre2_code *compile(struct render *r, const char *pattern, pcre2_general_context *memory)
{
    int error;
    PCRE2_SIZE offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF | PCRE2_UCP,
                                     &error, &offset, pcre2_compile_context_create(memory));
    if (!code)
        render_fail(r, ERR_UNSUPPORTED, "this build of PCRE2 lacks Unicode");
    return code;
}

static const struct unicode *tables(struct render *r)
{
    if (!r->unicode) {
        pcre2_general_context *memory = pcre2_general_context_create(take_memory, leave_memory, r);
        r->unicode = render_allocate(r, sizeof *r->unicode);
        r->unicode->unprintable = compile(r, "[\\p{C}\\p{Z}]", memory);
        r->unicode->cased = compile(r, "[\\p{Lu}\\p{Ll}\\p{Lt}]", memory);
        r->unicode->match = pcre2_match_data_create(1, memory);
    }
    render_spend(r, 4);
    return r->unicode;
}

/* Python's str.isspace. */
bool unicode_is_space(uint32_t code)
{
    return (code >= 9 && code <= 13) || (code >= 28 && code <= 32) || code == 0x85 || code == 0xa0 ||
           code == 0x1680 || (code >= 0x2000 && code <= 0x200a) || code == 0x2028 || code == 0x2029 ||
           code == 0x202f || code == 0x205f || code == 0x3000;
}

bool unicode_ends_line(uint32_t code)
{
    return (code >= 10 && code <= 13) || (code >= 28 && code <= 30) || code == 0x85 || code == 0x2028 ||
           code == 0x2029;
}

bool unicode_is_printable(struct render *r, struct string character)
{
    const char *bytes = string_bytes(character);
    if (character.length == 1)
        return *bytes >= ' ' && *bytes <= '~';
    const struct unicode *u = tables(r);
    return pcre2_match(u->unprintable, (PCRE2_SPTR)bytes, character.length, 0, 0, u->match, NULL) < 0;
}

struct string unicode_change_case(struct render *r, struct string s, enum letter_case wanted)
{
    struct string changed = {0};
    bool follows_letter = false;
    for (size_t at = 0, length; at < s.length; at += length) {
        const struct unicode *u = tables(r);
        bool is_upper = wanted == CASE_UPPER || (wanted == CASE_CAPITALIZE && at == 0) ||
                        (wanted == CASE_TITLE && !follows_letter);
        PCRE2_UCHAR bytes[16];
        PCRE2_SIZE n_bytes = sizeof bytes;
        length = string_character(s, at).length;
        int n_letters =
            pcre2_substitute(u->cased, (PCRE2_SPTR)string_bytes(s) + at, length, 0, PCRE2_SUBSTITUTE_EXTENDED,
                             u->match, NULL, (PCRE2_SPTR)(is_upper ? "\\U$0" : "\\L$0"), 4, bytes, &n_bytes);
        follows_letter = n_letters > 0;
        if (follows_letter)
            string_put(r, &changed, (const char *)bytes, n_bytes, string_marks(s)[at]);
        else
            string_append(r, &changed, string_slice(s, at, at + length));
    }
    return changed;
}
