#include "engine/text/tokenizer/utf8.h"

#include <stdint.h>

struct utf8_step utf8_next(const char *text, size_t n_bytes)
{
    const uint8_t *bytes = (const uint8_t *)text;
    uint8_t lead = bytes[0];
    if (lead < 0x80)
        return (struct utf8_step){UTF8_WHOLE, 1};
    if (lead < 0xc2 || lead > 0xf4)
        return (struct utf8_step){UTF8_INVALID, 1};

    /* Narrowing the second byte's range excludes overlong forms, surrogates and values past U+10FFFF. */
    uint8_t low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    for (size_t i = 1; i < length; i++, low = 0x80, high = 0xbf) {
        if (i == n_bytes)
            return (struct utf8_step){UTF8_UNFINISHED, i};
        if (bytes[i] < low || bytes[i] > high)
            return (struct utf8_step){UTF8_INVALID, i};
    }
    return (struct utf8_step){UTF8_WHOLE, length};
}

size_t utf8_valid_length(const char *text, size_t n_bytes)
{
    size_t at = 0;
    while (at < n_bytes) {
        struct utf8_step step = utf8_next(text + at, n_bytes - at);
        if (step.state != UTF8_WHOLE)
            break;
        at += step.length;
    }
    return at;
}
