#include "engine/text/reply/internal.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- Markers ---- */

static enum status set_marker(struct reply_syntax *syntax, enum marker marker, const char *spelling,
                              struct error *err)
{
    int32_t *tokens = NULL;
    size_t n_tokens = 0;
    if (spelling && tokenizer_encode(syntax->tokenizer, &tokens, &n_tokens, spelling, strlen(spelling),
                                     (struct encode_options){.parse_special = true}, err))
        return err->status;
    bool is_control = n_tokens == 1 && !tokenizer_piece(syntax->tokenizer, *tokens).length;
    syntax->markers[marker].spelling = spelling;
    syntax->markers[marker].token = is_control ? *tokens : -1;
    syntax->markers[marker].is_one_token = n_tokens == 1;
    free(tokens);

    /* Such a format needs no marker, and text that spelt one would get past its grammar. */
    bool is_needless = marker == CALL_START && syntax->format->is_whole_answer;
    char byte[] = {(char)(FIRST_MARKER_BYTE + marker), '\0'};
    snprintf(syntax->markers[marker].text, MAX_MARKER_BYTES, "%s",
             is_control                 ? byte
             : spelling && !is_needless ? spelling
                                        : "");
    return STATUS_OK;
}

/* Appends a pattern, with its markers as they stand in a reply, or else spelt out. */
static void expand(char *out, size_t size, const struct reply_syntax *syntax, const char *pattern,
                   bool spells)
{
    for (; pattern && *pattern; pattern++) {
        const char *part = (char[2]){*pattern};
        if (is_marker_byte(*pattern))
            part = spells ? syntax->markers[marker_of(*pattern)].spelling
                          : syntax->markers[marker_of(*pattern)].text;
        snprintf(strchr(out, '\0'), size - strlen(out), "%s", part);
    }
}

/* Mostly these do not follow from the format: Mistral's models have used both pairs. */
static enum status find_reasoning_markers(struct reply_syntax *syntax, struct gguf_string template,
                                          struct error *err)
{
    if (set_marker(syntax, REASONING_START, "[THINK]", err))
        return err->status;
    bool has_tags = mentions(template, "think>"), has_brackets = mentions(template, "[THINK]");
    bool uses_brackets = !has_tags && (has_brackets || syntax->markers[REASONING_START].token >= 0);
    if (set_marker(syntax, REASONING_START, uses_brackets ? "[THINK]" : "<think>", err) ||
        set_marker(syntax, REASONING_END, uses_brackets ? "[/THINK]" : "</think>", err))
        return err->status;
    syntax->expects_reasoning = (has_tags || has_brackets) && syntax->markers[REASONING_START].is_one_token;
    memcpy(syntax->thought, syntax->markers[REASONING_START].text, MAX_MARKER_BYTES);
    return STATUS_OK;
}

static enum status set_markers(struct reply_syntax *syntax, struct gguf_string template, struct error *err)
{
    const struct reply_format *format = syntax->format;
    for (enum marker marker = 0; marker < N_MARKERS; marker++)
        if (set_marker(syntax, marker, format->markers[marker], err))
            return err->status;
    expand(syntax->thought, MAX_MARKER_BYTES, syntax, format->thought, false);
    expand(syntax->joiner, MAX_MARKER_BYTES, syntax, format->joiner, false);
    expand(syntax->answer, MAX_MARKER_BYTES, syntax, format->answer, false);
    if (format->lead && format->markers[CALL_START] && !format->is_whole_answer) {
        char *end = stpcpy(syntax->call_opening, syntax->markers[CALL_START].text);
        snprintf(end, MAX_MARKER_BYTES - (size_t)(end - syntax->call_opening), "%.*s",
                 (int)plain_length(format->lead), format->lead);
    }
    syntax->expects_reasoning = true;
    return format->thought ? STATUS_OK : find_reasoning_markers(syntax, template, err);
}

/* Where only the answer can follow, its header is forced too, or the model might think again. */
enum status reply_closing_tokens(const struct reply_syntax *syntax, int32_t **tokens, size_t *n_tokens,
                                 struct error *err)
{
    char text[3 * MAX_MARKER_BYTES] = "";
    expand(text, sizeof text, syntax, syntax->markers[REASONING_END].text, true);
    expand(text, sizeof text, syntax, syntax->joiner, true);
    expand(text, sizeof text, syntax, syntax->n_tools ? NULL : syntax->answer, true);
    return tokenizer_encode(syntax->tokenizer, tokens, n_tokens, text, strlen(text),
                            (struct encode_options){.parse_special = true}, err);
}

struct gguf_string reply_piece(const struct reply_syntax *syntax, int32_t token)
{
    for (enum marker marker = 0; marker < N_MARKERS; marker++)
        if (syntax->markers[marker].token == token)
            return (struct gguf_string){syntax->markers[marker].text, 1};
    return tokenizer_piece(syntax->tokenizer, token);
}

/* ---- Tools ---- */

enum status load_json(json_t **value, const char *text, const char *what, struct error *err)
{
    json_error_t cause;
    errno = 0;
    *value = json_loads(text, JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &cause);
    if (*value)
        return STATUS_OK;
    if (errno == ENOMEM) /* Jansson reports that as a syntax error, or not at all */
        return fail(err, ERR_MEMORY, "out of memory for %s", what);
    return fail(err, ERR_ARGUMENT, "%s is not valid JSON at line %d, column %d: %s", what, cause.line,
                cause.column, cause.text);
}

static enum status read_tools(struct reply_syntax *syntax, const char *text, struct error *err)
{
    if (load_json(&syntax->tools_json, text, "tools", err))
        return err->status;
    if (!json_is_array(syntax->tools_json))
        return fail(err, ERR_ARGUMENT, "tools must be a JSON array");
    syntax->n_tools = json_array_size(syntax->tools_json);
    syntax->tools = calloc(syntax->n_tools + 1, sizeof *syntax->tools);
    if (!syntax->tools)
        return fail(err, ERR_MEMORY, "out of memory for tools");
    for (size_t i = 0; i < syntax->n_tools; i++) {
        const json_t *function = json_object_get(json_array_get(syntax->tools_json, i), "function");
        const json_t *parameters = json_object_get(function, "parameters");
        struct reply_tool *tool = &syntax->tools[i];
        *tool = (struct reply_tool){.name = json_string_value(json_object_get(function, "name")),
                                    .parameters = json_is_null(parameters) ? NULL : parameters,
                                    .is_strict = json_is_true(json_object_get(function, "strict"))};
        if (!tool->name || !*tool->name)
            return fail(err, ERR_ARGUMENT, "tools[%zu] must be a function with a name", i);
    }
    return STATUS_OK;
}

const struct reply_tool *find_tool(const struct reply_syntax *syntax, const char *name)
{
    for (size_t i = 0; name && i < syntax->n_tools; i++)
        if (!strcmp(syntax->tools[i].name, name))
            return &syntax->tools[i];
    return NULL;
}

/* ---- Demands ---- */

static enum status check_demands(const struct reply_syntax *syntax, const struct reply_demands *demands,
                                 bool has_strict_tool, struct error *err)
{
    if (!!demands->json_schema + !!demands->regex + !!demands->gbnf > 1)
        return fail(err, ERR_ARGUMENT, "give only one of a JSON schema, a regular expression and a grammar");
    if (demands->tools && !demands->is_chat)
        return fail(err, ERR_ARGUMENT, "tools need is_chat");
    if (demands->requires_call && !syntax->n_tools)
        return fail(err, ERR_ARGUMENT, "tools must be given if a call is required");
    if (demands->required_tool && !find_tool(syntax, demands->required_tool))
        return fail(err, ERR_ARGUMENT, "tools has no \"%.100s\", to which a call is required",
                    demands->required_tool);
    if (syntax->enforces_calls && !syntax->format->lead)
        return fail(err, ERR_UNSUPPORTED,
                    "tools cannot be strict, required or joined with a schema here, since voltaic does not "
                    "know how this chat template writes calls");
    /* In these cases the parser could not tell which of the two the grammar had allowed. */
    if (syntax->n_tools && (demands->regex || demands->gbnf))
        return fail(err, ERR_UNSUPPORTED, "tools cannot be joined with a regular expression or a grammar");
    if (has_strict_tool && demands->json_schema && !demands->requires_call && syntax->format->is_whole_answer)
        return fail(err, ERR_UNSUPPORTED,
                    "tools cannot be strict beside a JSON schema here, since this chat template writes a "
                    "call as bare JSON");
    return STATUS_OK;
}

enum status reply_syntax_open(struct reply_syntax *syntax, const struct reply_demands *demands,
                              const struct tokenizer *tokenizer, struct error *err)
{
    const struct reply_format *format = detect_format(demands->template);
    bool has_constraint = demands->json_schema || demands->regex || demands->gbnf, has_strict_tool = false;
    *syntax = (struct reply_syntax){
        .format = format,
        .tokenizer = tokenizer,
        .allows_one_call = demands->allows_one_call || (format->lead && !format->separator),
        /* A JSON answer may begin as such a call does. */
        .holds_calls =
            demands->holds_calls || (format->is_whole_answer && has_constraint && !demands->requires_call),
        .binds_answer = has_constraint || demands->requires_call};
    if (set_markers(syntax, demands->template, err) ||
        read_tools(syntax, demands->tools ? demands->tools : "[]", err))
        return err->status;
    syntax->expects_reasoning &= demands->is_chat; /* raw text has no other place for it than the answer's */
    for (size_t i = 0; i < syntax->n_tools; i++)
        has_strict_tool |= syntax->tools[i].is_strict;
    syntax->enforces_calls = syntax->n_tools && (has_strict_tool || syntax->binds_answer);
    return check_demands(syntax, demands, has_strict_tool, err);
}

void reply_syntax_close(struct reply_syntax *syntax)
{
    json_decref(syntax->tools_json);
    free(syntax->tools);
}
