#include "prompt.h"
#include "text_file.h"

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

static enum outcome copy_argument(struct text *text, const char *argument)
{
    *text = (struct text){.source = "-p", .bytes = strdup(argument), .length = strlen(argument)};
    return text->bytes ? SUCCEEDED : out_of_memory();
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
    struct text text = {0};
    enum outcome outcome = settings->prompt ? copy_argument(&text, settings->prompt)
                                            : read_text_file(&text, settings->prompt_path);
    if (!outcome) {
        if (settings->escape)
            text.length = unescape(text.bytes, text.length);
        outcome = tokenize_text(prompt, &text, model, tokenizer_flags(settings, command_default));
    }
    free(text.bytes);
    return outcome;
}
