/* Strings. Every operation is made of slicing and appending, which carry each byte's mark along. */
#include "engine/text/template/internal.h"
#include "engine/text/tokenizer/utf8.h"

struct string_store {
    uint32_t used, capacity;
    char bytes[]; /* `capacity` of them, then as many marks */
};

const char *string_bytes(struct string s)
{
    return s.store ? s.store->bytes + s.start : "";
}

const bool *string_marks(struct string s)
{
    return (const bool *)(string_bytes(s) + (s.store ? s.store->capacity : 0));
}

/* Appends the bytes, and returns the place for their marks. */
static bool *extend(struct render *r, struct string *s, const char *bytes, size_t n_bytes)
{
    size_t length = s->length + n_bytes;
    if (length > MAX_STRING_BYTES)
        render_fail(r, ERR_LIMIT, "the output or a string is longer than the limit of %d bytes",
                    MAX_STRING_BYTES);
    render_spend(r, 1 + n_bytes / BYTES_PER_STEP);
    struct string_store *store = s->store;
    if (!store || s->start + s->length != store->used || s->start + length > store->capacity) {
        size_t capacity = s->length ? 2 * length : length;
        store = render_allocate(r, sizeof *store + 2 * capacity);
        store->used = s->length;
        store->capacity = capacity;
        memcpy(store->bytes, string_bytes(*s), s->length);
        memcpy(store->bytes + capacity, string_marks(*s), s->length);
        *s = (struct string){store, 0, s->length};
    }
    char *added = memcpy(store->bytes + store->used, bytes, n_bytes);
    store->used += n_bytes;
    s->length = length;
    return (bool *)(added + store->capacity);
}

void string_put(struct render *r, struct string *s, const char *bytes, size_t length, bool is_data)
{
    memset(extend(r, s, bytes, length), is_data, length);
}

void string_append(struct render *r, struct string *s, struct string tail)
{
    if (!s->length)
        *s = tail;
    else if (tail.length)
        memcpy(extend(r, s, string_bytes(tail), tail.length), string_marks(tail), tail.length);
}

struct string string_from(struct render *r, const char *bytes, size_t length, bool is_data)
{
    struct string s = {0};
    string_put(r, &s, bytes, length, is_data);
    return s;
}

struct string string_own(struct render *r, const char *text)
{
    return string_from(r, text, strlen(text), false);
}

struct string string_slice(struct string s, size_t start, size_t end)
{
    return (struct string){s.store, s.start + start, end - start};
}

bool string_is(struct string s, const char *text)
{
    return s.length == strlen(text) && memcmp(string_bytes(s), text, s.length) == 0;
}

bool string_is_among(struct string s, const char *words)
{
    while (*words) {
        size_t length = strcspn(words, " ");
        if (length == s.length && memcmp(string_bytes(s), words, length) == 0)
            return true;
        words += length + (words[length] == ' ');
    }
    return false;
}

int string_compare(struct render *r, struct string a, struct string b)
{
    size_t n_common = a.length < b.length ? a.length : b.length;
    render_spend(r, n_common / BYTES_PER_STEP);
    int order = memcmp(string_bytes(a), string_bytes(b), n_common);
    return order ? order : (a.length > b.length) - (a.length < b.length);
}

ptrdiff_t string_find(struct render *r, struct string s, struct string part, size_t from)
{
    const char *bytes = string_bytes(s);
    const char *found = memmem(bytes + from, s.length - from, string_bytes(part), part.length);
    size_t end = found ? (size_t)(found - bytes) + part.length : s.length;
    render_spend(r, 1 + (end - from) / BYTES_PER_STEP);
    return found ? found - bytes : -1;
}

struct character string_character(struct string s, size_t at)
{
    const char *bytes = string_bytes(s) + at;
    size_t length = utf8_next(bytes, s.length - at).length;
    uint32_t code = (uint8_t)bytes[0] & (length == 1 ? 0xff : 0x7f >> length);
    for (size_t i = 1; i < length; i++)
        code = code << 6 | (bytes[i] & 0x3f);
    return (struct character){code, length};
}

static bool continues_character(char byte)
{
    return (byte & 0xc0) == 0x80;
}

size_t string_skip(struct render *r, struct string s, size_t at, size_t n_characters)
{
    render_spend(r, n_characters / 4);
    for (; n_characters && at < s.length; n_characters--)
        at += string_character(s, at).length;
    return at;
}

size_t string_count(struct render *r, struct string s)
{
    render_spend(r, s.length / BYTES_PER_STEP);
    const char *bytes = string_bytes(s);
    size_t count = 0;
    for (size_t at = 0; at < s.length; at++)
        count += !continues_character(bytes[at]);
    return count;
}

/* Without a set, white space is meant. */
static bool is_in_set(struct render *r, struct string s, size_t at, const struct string *set)
{
    render_spend(r, 1);
    struct character c = string_character(s, at);
    return set ? string_find(r, *set, string_slice(s, at, at + c.length), 0) >= 0 : unicode_is_space(c.code);
}

struct string string_strip(struct render *r, struct string s, const struct string *set, enum side sides)
{
    size_t start = 0, end = s.length;
    while (sides & SIDE_LEFT && start < end && is_in_set(r, s, start, set))
        start += string_character(s, start).length;
    while (sides & SIDE_RIGHT && start < end) {
        size_t last = end - 1;
        while (last > start && continues_character(string_bytes(s)[last]))
            last--;
        if (!is_in_set(r, s, last, set))
            break;
        end = last;
    }
    return string_slice(s, start, end);
}

static ptrdiff_t find_space(struct render *r, struct string s)
{
    for (size_t at = 0; at < s.length; at += string_character(s, at).length)
        if (is_in_set(r, s, at, NULL))
            return (ptrdiff_t)at;
    return -1;
}

/* Cuts `most` times, or everywhere if that is negative. Without a separator it cuts at runs of white space.
 */
struct list string_split(struct render *r, struct string s, const struct string *separator, int64_t most)
{
    if (separator && !separator->length)
        render_fail(r, ERR_UNSUPPORTED, "splitting at or replacing an empty string is not supported");
    struct list parts = {0};
    for (;;) {
        if (!separator)
            s = string_strip(r, s, NULL, SIDE_LEFT);
        ptrdiff_t at = separator ? string_find(r, s, *separator, 0) : find_space(r, s);
        if (at < 0 || parts.length == most)
            break;
        list_push(r, &parts, STRING(string_slice(s, 0, at)));
        s = string_slice(s, at + (separator ? separator->length : 0), s.length);
    }
    if (separator || s.length)
        list_push(r, &parts, STRING(s));
    return parts;
}

struct list string_lines(struct render *r, struct string s)
{
    render_spend(r, s.length / 4);
    struct list lines = {0};
    for (size_t start = 0, at = 0, next; at < s.length; at = next) {
        struct character c = string_character(s, at);
        next = at + c.length;
        if (unicode_ends_line(c.code)) {
            list_push(r, &lines, STRING(string_slice(s, start, at)));
            next += c.code == '\r' && next < s.length && string_bytes(s)[next] == '\n';
            start = next;
        }
    }
    return lines;
}
