/* Cuts text at the spellings of special tokens, the longest first. User-defined tokens always count;
 * control and unknown tokens only on request. One pass over the text serves all tokens of one length. */
#include "engine/text/tokenizer/internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool is_special(const struct token *token)
{
    if (token->type != TOKEN_USER_DEFINED && token->type != TOKEN_CONTROL && token->type != TOKEN_UNKNOWN)
        return false;
    /* A spelling that is not whole characters could only match inside one, and leave broken fragments. */
    struct gguf_string spelling = token->spelling;
    return spelling.length > 0 && utf8_valid_length(spelling.bytes, spelling.length) == spelling.length;
}

static int compare_specials(const void *left, const void *right)
{
    struct gguf_string a = ((const struct special_token *)left)->spelling;
    struct gguf_string b = ((const struct special_token *)right)->spelling;
    if (a.length != b.length)
        return a.length > b.length ? -1 : 1;
    return memcmp(a.bytes, b.bytes, a.length);
}

/* Phi-3's special tokens swallow the white space after them. A file tells that only by the model's name. */
static bool is_phi3(const struct gguf *file)
{
    struct gguf_string model_name = {"", 0};
    gguf_get_string(file, "general.name", &model_name, &(struct error){0}); /* of another kind, it is none */
    char name[256];
    snprintf(name, sizeof name, "%.*s", GGUF_PRINT(model_name));
    return strcasestr(name, "phi-3") || strcasestr(name, "phi3");
}

static bool swallows_in_phi3(struct gguf_string spelling)
{
    return !gguf_string_is(spelling, "<unk>") && !gguf_string_is(spelling, "<s>") &&
           !gguf_string_is(spelling, "<|endoftext|>");
}

enum status special_load(struct tokenizer *t, const struct gguf *file, struct error *err)
{
    bool swallows = is_phi3(file);
    size_t count = 0;
    for (int32_t id = 0; id < t->facts.n_tokens; id++)
        count += is_special(&t->tokens[id]);
    if (count == 0)
        return STATUS_OK;
    t->specials = calloc(count, sizeof *t->specials);
    if (!t->specials)
        return fail(err, ERR_MEMORY, "out of memory for %zu special tokens", count);

    for (int32_t id = 0; id < t->facts.n_tokens; id++) {
        const struct token *token = &t->tokens[id];
        if (!is_special(token))
            continue;
        t->specials[t->n_specials++] =
            (struct special_token){.spelling = token->spelling,
                                   .id = id,
                                   .swallows_spaces = swallows && swallows_in_phi3(token->spelling)};
        t->begins_special[(uint8_t)token->spelling.bytes[0]] = true;
    }
    qsort(t->specials, count, sizeof *t->specials, compare_specials);
    for (int32_t i = t->n_specials - 1, end = t->n_specials; i >= 0; i--) {
        if (t->specials[i].spelling.length != t->specials[end - 1].spelling.length)
            end = i + 1;
        t->specials[i].group_end = end;
    }
    return STATUS_OK;
}

/* The token that `text` begins with, among the equally long ones from specials[group] on, or NULL. */
static const struct special_token *match_in_group(const struct encoder *e, int32_t group, const char *text)
{
    const struct tokenizer *t = e->tokenizer;
    if (!t->begins_special[(uint8_t)text[0]])
        return NULL;
    const struct special_token *first = &t->specials[group];
    struct special_token wanted = {.spelling = {text, first->spelling.length}};
    const struct special_token *found =
        bsearch(&wanted, first, (size_t)(first->group_end - group), sizeof *first, compare_specials);
    if (!found)
        return NULL;
    bool has_data = e->is_data && memchr(e->is_data + (text - e->text), true, found->spelling.length);
    return t->tokens[found->id].type == TOKEN_USER_DEFINED || (e->parse_special && !has_data) ? found : NULL;
}

/* Cuts at one group's tokens, and leaves what lies between them to the shorter groups. The recursion is as
 * deep as there are lengths, which MAX_SPELLING_BYTES bounds. */
static enum status cut_at_group(struct encoder *e, int32_t group, struct gguf_string text)
{
    const struct tokenizer *t = e->tokenizer;
    if (text.length == 0)
        return STATUS_OK;
    if (group == t->n_specials)
        return t->pre ? bpe_encode(e, text) : sentencepiece_encode(e, text);

    size_t length = t->specials[group].spelling.length, done = 0;
    int32_t shorter = t->specials[group].group_end;
    for (size_t at = 0; at + length <= text.length;) {
        const struct special_token *found = match_in_group(e, group, text.bytes + at);
        if (!found) {
            at++;
            continue;
        }
        if (cut_at_group(e, shorter, (struct gguf_string){text.bytes + done, at - done}) ||
            emit_token(e, found->id))
            return e->err->status;
        at += length;
        while (found->swallows_spaces && at < text.length && text.bytes[at] &&
               strchr(" \t\n\v\f\r", text.bytes[at]))
            at++;
        done = at;
    }
    return cut_at_group(e, shorter, (struct gguf_string){text.bytes + done, text.length - done});
}

enum status special_encode(struct encoder *e, struct gguf_string text)
{
    return cut_at_group(e, 0, text);
}
