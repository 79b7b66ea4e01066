#include "cli/common/prompt.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

size_t unescape(char *text, size_t length)
{
    static const char letters[] = "nrt'\"\\", meanings[] = "\n\r\t'\"\\";
    size_t n_kept = 0;
    for (size_t i = 0; i < length; i++) {
        char byte = text[i];
        if (byte == '\\' && i + 1 < length) {
            const char *letter = memchr(letters, text[i + 1], sizeof letters - 1);
            if (letter) {
                byte = meanings[letter - letters];
                i += 1;
            } else if (text[i + 1] == 'x' && i + 3 < length && isxdigit((unsigned char)text[i + 2]) &&
                       isxdigit((unsigned char)text[i + 3])) {
                byte = (char)strtol((char[]){text[i + 2], text[i + 3], '\0'}, NULL, 16);
                i += 3;
            }
        }
        text[n_kept++] = byte;
    }
    return n_kept;
}

enum outcome read_given_text(struct text *text, const char *flag, const char *argument, const char *path,
                             bool unescapes)
{
    enum outcome outcome;
    if (argument) {
        *text = (struct text){.source = flag, .bytes = strdup(argument), .length = strlen(argument)};
        outcome = text->bytes ? SUCCEEDED : out_of_memory();
    } else {
        outcome = read_text_file(text, path);
    }
    if (!outcome && unescapes)
        text->length = unescape(text->bytes, text->length);
    return outcome;
}

static enum outcome tokenize_text(struct prompt *prompt, const struct text *text, const voltaic_model *model,
                                  uint32_t flags)
{
    voltaic_error error;
    if (!voltaic_tokenize(model, text->bytes + text->start, text->length - text->start, flags,
                          &prompt->tokens, &prompt->n_tokens, &error))
        return SUCCEEDED;
    if (error.status != VOLTAIC_ERROR_TEXT)
        return library_failure(&error);
    /* Fail again with the byte-order mark in place, so that the message gives an offset in the file. */
    if (text->start)
        voltaic_tokenize(model, text->bytes, text->length, flags, &prompt->tokens, &prompt->n_tokens, &error);
    return complain(FAILED, "%s: %s", text->source, error.message);
}

enum outcome check_utf8(const struct text *text, const voltaic_model *model)
{
    struct prompt unused = {0};
    enum outcome outcome = tokenize_text(&unused, text, model, 0);
    voltaic_free(unused.tokens);
    return outcome;
}

enum outcome check_stops(const voltaic_request_options *options, const voltaic_model *model)
{
    for (size_t i = 0; i < options->n_stops; i++) {
        /* Tokenizing is the library's check for valid UTF-8. */
        const char *stop = options->stops[i];
        struct prompt unused;
        voltaic_error error;
        if (voltaic_tokenize(model, stop, strlen(stop), 0, &unused.tokens, &unused.n_tokens, &error))
            return complain(FAILED, "stop string %zu: %s", i + 1, error.message);
        voltaic_free(unused.tokens);
    }
    return SUCCEEDED;
}

uint32_t tokenizer_flags(const struct settings *settings, enum special_tokens command_default)
{
    int32_t special_tokens = settings->special_tokens ? settings->special_tokens : (int32_t)command_default;
    return (settings->no_bos ? 0 : VOLTAIC_ADD_SPECIAL) |
           (special_tokens == SPECIAL_PARSED ? VOLTAIC_PARSE_SPECIAL : 0);
}

enum outcome read_prompt(struct prompt *prompt, const struct settings *settings, const voltaic_model *model,
                         enum special_tokens command_default)
{
    *prompt = (struct prompt){0};
    struct text text;
    enum outcome outcome =
        read_given_text(&text, "-p", settings->prompt, settings->prompt_path, settings->escape);
    if (!outcome)
        outcome = tokenize_text(prompt, &text, model, tokenizer_flags(settings, command_default));
    free(text.bytes);
    return outcome;
}
