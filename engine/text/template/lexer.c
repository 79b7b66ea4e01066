/* Cuts a template into lexemes, and trims white space as trim_blocks and lstrip_blocks do. */
#include "engine/text/template/syntax.h"
#include "engine/text/tokenizer/utf8.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"

static struct string rest(const struct lexer *l)
{
    return string_slice(l->source, l->at, l->source.length);
}

static struct string take(struct lexer *l, size_t length)
{
    struct string taken = string_slice(l->source, l->at, l->at + length);
    for (; length; length--)
        l->line += l->bytes[l->at++] == '\n';
    return taken;
}

static void skip_space(struct lexer *l)
{
    take(l, rest(l).length - string_strip(l->r, rest(l), NULL, SIDE_LEFT).length);
}

/* `sign` is the byte before the tag's end. */
static void trim_after_tag(struct lexer *l, char sign, bool is_print)
{
    if (sign == '-')
        skip_space(l);
    else if (sign != '+' && !is_print && l->bytes[l->at] == '\n')
        take(l, 1);
}

static bool opens_tag(const char *bytes)
{
    return bytes[0] == '{' && (bytes[1] == '{' || bytes[1] == '%' || bytes[1] == '#');
}

static void read_text(struct lexer *l)
{
    size_t length = 0;
    while (length < rest(l).length && !opens_tag(l->bytes + l->at + length))
        length++;
    bool begins_line = l->at == 0 || l->bytes[l->at - 1] == '\n';
    l->kind = LEX_TEXT;
    l->spelling = take(l, length);

    const char *tag = l->bytes + l->at, *text = string_bytes(l->spelling);
    if (!rest(l).length || tag[2] == '+' || (tag[1] == '{' && tag[2] != '-'))
        return;
    size_t n_kept = string_strip(l->r, l->spelling, NULL, SIDE_RIGHT).length;
    const char *line_end = memrchr(text + n_kept, '\n', length - n_kept);
    if (tag[2] == '-' || (!line_end && begins_line && n_kept == 0))
        l->spelling.length = n_kept;
    else if (line_end)
        l->spelling.length = line_end + 1 - text;
}

static void open_tag(struct lexer *l)
{
    const char *tag = l->bytes + l->at;
    l->spelling = take(l, tag[2] == '-' || tag[2] == '+' ? 3 : 2);
    if (tag[1] != '#') {
        l->kind = tag[1] == '{' ? LEX_OPEN_PRINT : LEX_OPEN_STATEMENT;
        l->closer = tag[1] == '{' ? '}' : '%';
        return;
    }
    const char *start = l->bytes + l->at, *end = memmem(start, rest(l).length, "#}", 2);
    if (!end)
        render_fail(l->r, ERR_FORMAT, "a comment is not closed");
    take(l, end + 2 - start);
    trim_after_tag(l, end > start ? end[-1] : 0, false);
    l->kind = LEX_TEXT;
    l->spelling.length = 0;
}

static bool close_tag(struct lexer *l)
{
    const char *c = l->bytes + l->at;
    bool is_print = l->closer == '}', has_sign = *c == '-' || (*c == '+' && !is_print);
    if (l->n_braces > 0 || c[has_sign] != l->closer || c[has_sign + 1] != '}')
        return false;
    l->kind = LEX_CLOSE;
    l->closer = 0;
    l->spelling = take(l, has_sign + 2);
    trim_after_tag(l, *c, is_print);
    return true;
}

static void put_code(struct lexer *l, struct string *text, size_t n_digits, int base)
{
    char digits[9] = "", bytes[4];
    if (strspn(l->bytes + l->at, DIGITS "abcdefABCDEF") < n_digits)
        render_fail(l->r, ERR_FORMAT, "an escape has too few digits");
    memcpy(digits, string_bytes(take(l, n_digits)), n_digits);
    unsigned long code = strtoul(digits, NULL, base);
    if (code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff))
        render_fail(l->r, ERR_FORMAT, "an escape is not a character");
    size_t length = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    for (size_t i = length - 1; i > 0; i--, code >>= 6)
        bytes[i] = (char)(0x80 | (code & 0x3f));
    bytes[0] = (char)(length == 1 ? code : 0xff00 >> length | code);
    string_put(l->r, text, bytes, length, false);
}

/* Python's escapes, after the backslash. An unknown one stays as it is. */
static void read_escape(struct lexer *l, struct string *text)
{
    static const char letters[] = "\\'\"abfnrtv\n", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char c = l->bytes[l->at];
    const char *letter = c ? strchr(letters, c) : NULL;
    size_t n_octal = strspn(l->bytes + l->at, "01234567");
    if (letter) {
        take(l, 1);
        string_put(l->r, text, meanings + (letter - letters), c != '\n', false);
    } else if (c == 'x' || c == 'u' || c == 'U') {
        take(l, 1);
        put_code(l, text, c == 'x' ? 2 : c == 'u' ? 4 : 8, 16);
    } else if (n_octal) {
        put_code(l, text, n_octal < 3 ? n_octal : 3, 8);
    } else if (c == 'N') {
        render_fail(l->r, ERR_UNSUPPORTED, "the escape \\N is not supported");
    } else {
        string_put(l->r, text, "\\", 1, false);
    }
}

static struct value read_string(struct lexer *l)
{
    struct string text = {0};
    char quote = *string_bytes(take(l, 1));
    while (rest(l).length) {
        struct string byte = take(l, 1);
        if (*string_bytes(byte) == quote)
            return STRING(text);
        if (*string_bytes(byte) == '\\')
            read_escape(l, &text);
        else
            string_append(l->r, &text, byte);
    }
    render_fail(l->r, ERR_FORMAT, "a string is not closed");
}

static struct value read_number(struct lexer *l)
{
    const char *c = l->bytes + l->at;
    bool is_index = c[-1] == '.'; /* as in a.0.1 */
    int n_whole = (int)strspn(c, DIGITS);
    int n_decimals = c[n_whole] == '.' && !is_index ? (int)strspn(c + n_whole + 1, DIGITS) : 0;
    const char *end = c + n_whole + (n_decimals ? 1 + n_decimals : 0);
    long exponent = 0;
    if ((*end == 'e' || *end == 'E') && strspn(end + 1 + (end[1] == '-' || end[1] == '+'), DIGITS))
        exponent = strtol(end + 1, (char **)&end, 10);
    take(l, end - c);

    char plain[96]; /* without a decimal point, which depends on the locale */
    errno = 0;
    long long whole = end == c + n_whole ? strtoll(c, NULL, 10) : 0;
    if (errno || end - c > 64 || exponent < -9999)
        render_fail(l->r, ERR_LIMIT, "a number is past the limit of 64 bits");
    if (end == c + n_whole)
        return INTEGER(whole);
    snprintf(plain, sizeof plain, "%.*s%.*se%ld", n_whole, c, n_decimals, c + n_whole + 1,
             exponent - n_decimals);
    return FLOAT(strtod(plain, NULL));
}

static void read_inside_tag(struct lexer *l)
{
    const char *c = l->bytes + l->at;
    size_t start = l->at;
    if (*c == '"' || *c == '\'' || (*c >= '0' && *c <= '9')) {
        l->kind = LEX_LITERAL;
        l->literal = *c >= '0' ? read_number(l) : read_string(l);
    } else if (strspn(c, LETTERS)) {
        l->kind = LEX_NAME;
        take(l, strspn(c, LETTERS DIGITS));
    } else {
        l->kind = LEX_SIGN;
        l->n_braces += (*c == '{') - (*c == '}');
        bool is_pair =
            rest(l).length > 1 && string_is_among(string_slice(rest(l), 0, 2), "== != <= >= // **");
        take(l, is_pair ? 2 : string_character(rest(l), 0).length);
    }
    l->spelling = string_slice(l->source, start, l->at);
}

void lexer_next(struct lexer *l)
{
    if (l->closer)
        skip_space(l);
    l->r->line = l->line;
    if (!rest(l).length) {
        l->kind = LEX_END;
        l->spelling = rest(l);
    } else if (l->closer) {
        if (!close_tag(l))
            read_inside_tag(l);
    } else if (opens_tag(l->bytes + l->at)) {
        open_tag(l);
    } else {
        read_text(l);
    }
}

void lexer_start(struct lexer *l, struct render *r, struct gguf_string source)
{
    if (source.length > MAX_TEMPLATE_BYTES)
        render_fail(r, ERR_LIMIT, "the chat template has %zu bytes, over the limit of %d", source.length,
                    MAX_TEMPLATE_BYTES);
    /* Jinja makes every line end a line feed, and drops the last one. */
    size_t n_valid = utf8_valid_length(source.bytes, source.length), length = 0;
    char *bytes = render_allocate(r, n_valid + 1);
    r->line = 1;
    for (size_t at = 0; at < n_valid; at++) {
        char c = source.bytes[at];
        if (c != '\n' || at == 0 || source.bytes[at - 1] != '\r')
            bytes[length++] = c == '\r' ? '\n' : c;
        r->line += c == '\n';
    }
    if (n_valid < source.length)
        render_fail(r, ERR_FORMAT, "the text is not valid UTF-8");
    if (length && bytes[length - 1] == '\n')
        bytes[--length] = 0;
    *l = (struct lexer){.r = r, .source = string_from(r, bytes, length, false), .bytes = bytes, .line = 1};
    lexer_next(l);
}
