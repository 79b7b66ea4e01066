/* Writes a call's arguments as JSON, and passes them on if the call is open. */
#include "engine/text/reply/internal.h"

#include <stdio.h>
#include <string.h>

void add_arguments(struct reply_parser *p, const char *bytes, size_t n_bytes)
{
    bytes_append(&p->call.arguments, bytes, n_bytes);
    if (p->call.is_open && n_bytes)
        p->on_part(p->user, PART_ARGUMENTS, (struct gguf_string){bytes, n_bytes});
}

void add_text(struct reply_parser *p, const char *text)
{
    add_arguments(p, text, strlen(text));
}

void add_escaped(struct reply_parser *p, size_t start, size_t end)
{
    static const char plain[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    for (const char *byte = p->input.data + start; byte < p->input.data + end; byte++) {
        const char *known = memchr(plain, *byte, sizeof plain - 1);
        char escape[8];
        if (known)
            add_arguments(p, (char[]){'\\', letters[known - plain]}, 2);
        else if ((unsigned char)*byte < ' ')
            add_arguments(p, escape, (size_t)snprintf(escape, sizeof escape, "\\u%04X", *byte));
        else
            add_arguments(p, byte, !is_marker_byte(*byte));
    }
}

/* Templates print earlier calls' constants as Python does, and so the model may. */
struct gguf_string from_python(struct gguf_string text)
{
    struct gguf_string word = text;
    for (; word.length && is_blank(*word.bytes); word.length--)
        word.bytes++;
    while (word.length && is_blank(word.bytes[word.length - 1]))
        word.length--;
    const char *json = gguf_string_is(word, "True")    ? "true"
                       : gguf_string_is(word, "False") ? "false"
                       : gguf_string_is(word, "None")  ? "null"
                                                       : NULL;
    return json ? (struct gguf_string){json, strlen(json)} : text;
}
