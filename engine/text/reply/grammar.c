/* The grammar of a whole reply: any reasoning, and then an answer, calls, or either. It must agree with the
 * parser on where each of them begins. */
#include "engine/text/grammar/matcher.h"
#include "engine/text/reply/internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Each attempt gives up the schema of one more tool that is not strict, and the last those of all. */
enum { MAX_ATTEMPTS = 4 };

struct writer {
    struct grammar_builder *b;
    struct error *err;
    struct reply_syntax *syntax;
    const struct reply_demands *demands;
    const json_t *schema;
    const struct reply_tool *culprit; /* the tool at which the builder failed */
    grammar_fragment *calls;          /* room for one a tool */
};

#define FRAGMENTS(...)                                                                                       \
    (grammar_fragment[]){__VA_ARGS__}, sizeof((grammar_fragment[]){__VA_ARGS__}) / sizeof(grammar_fragment)
#define SEQUENCE(w, ...) grammar_sequence((w)->b, FRAGMENTS(__VA_ARGS__))
#define CHOICE(w, ...) grammar_choice((w)->b, FRAGMENTS(__VA_ARGS__))

static grammar_fragment literal(struct writer *w, const char *text)
{
    return grammar_literal(w->b, text, strlen(text));
}

static grammar_fragment regex(struct writer *w, const char *source)
{
    return grammar_regex(w->b, source, strlen(source));
}

static grammar_fragment marker(struct writer *w, enum marker which)
{
    int32_t token = w->syntax->markers[which].token;
    return token >= 0 ? grammar_token(w->b, token) : literal(w, w->syntax->markers[which].text);
}

static struct grammar_delimiter delimiter(struct writer *w, enum marker which, grammar_fragment then)
{
    int32_t token = w->syntax->markers[which].token;
    return (struct grammar_delimiter){token >= 0 ? NULL : w->syntax->markers[which].text, token, then};
}

/* ---- Calls ---- */

/* `text` may be NULL. */
static grammar_fragment filled(struct writer *w, const char *text, const char *name,
                               grammar_fragment arguments)
{
    grammar_fragment whole = GRAMMAR_EMPTY;
    for (size_t length; text && *text; text += length ? length : 1) {
        length = plain_length(text);
        grammar_fragment part = arguments;
        if (length)
            part = grammar_literal(w->b, text, length);
        else if (is_marker_byte(*text))
            part = marker(w, marker_of(*text));
        else if (*text == *TOOL_NAME)
            part = literal(w, name);
        else if (*text == *ID_CHARACTERS)
            part = grammar_repeat(w->b, regex(w, "[0-9A-Za-z]"), 1, w->syntax->format->id_length);
        whole = SEQUENCE(w, whole, part);
    }
    return whole;
}

static grammar_fragment pattern(struct writer *w, const char *text)
{
    return filled(w, text, "", GRAMMAR_EMPTY);
}

/* The tool's schema, narrowed to objects. NULL without memory. */
static json_t *schema_of(const struct reply_tool *tool)
{
    json_t *given = (json_t *)tool->parameters;
    if (!given)
        return json_pack("{s:s, s:b}", "type", "object", "additionalProperties", false);
    json_t *schema = json_pack("{s:s}", "type", "object");
    if (schema && json_is_object(given) && !tool->is_loose && json_object_update_missing(schema, given)) {
        json_decref(schema);
        return NULL;
    }
    return schema;
}

/* From its name on. */
static grammar_fragment one_call(struct writer *w, const struct reply_tool *tool, const json_t *schema)
{
    const struct reply_format *format = w->syntax->format;
    struct grammar_delimiter quote = delimiter(w, QUOTE, GRAMMAR_EMPTY);
    grammar_fragment arguments =
        strstr(format->call, TAGGED_ARGUMENTS)   ? grammar_tagged_members(w->b, schema, schema, format->tags)
        : strstr(format->call, QUOTED_ARGUMENTS) ? grammar_quoted_object(w->b, schema, schema, &quote)
                                                 : grammar_object(w->b, schema, schema);
    grammar_fragment rest = filled(w, format->call, tool->name, arguments);
    return SEQUENCE(w, literal(w, tool->name), rest);
}

/* All of a reply's calls, from the first one's name on. */
static enum status write_calls(struct writer *w, grammar_fragment *calls)
{
    const struct reply_syntax *syntax = w->syntax;
    const struct reply_tool *required = find_tool(syntax, w->demands->required_tool);
    size_t n_choices = 0;
    for (const struct reply_tool *tool = syntax->tools; tool < syntax->tools + syntax->n_tools; tool++) {
        if (required && tool != required)
            continue;
        json_t *schema = schema_of(tool);
        if (!schema)
            return fail(w->err, ERR_MEMORY, "out of memory for the grammar");
        w->calls[n_choices] = one_call(w, tool, schema);
        json_decref(schema);
        if (w->calls[n_choices++] == GRAMMAR_FAILED) {
            w->culprit = tool;
            return w->err->status;
        }
    }
    /* The model would otherwise be steered from a call that cannot be written to another tool. */
    int32_t impossible = grammar_require_texts(w->b, w->calls, n_choices);
    if (impossible >= 0) {
        w->culprit = required ? required : &syntax->tools[impossible];
        return w->err->status;
    }
    grammar_fragment call = grammar_choice(w->b, w->calls, n_choices), more = GRAMMAR_EMPTY;
    if (!syntax->allows_one_call)
        more = grammar_repeat(w->b, SEQUENCE(w, pattern(w, syntax->format->separator), call), 0,
                              GRAMMAR_UNBOUNDED);
    *calls = SEQUENCE(w, call, more, pattern(w, syntax->format->closing));
    return STATUS_OK;
}

/* ---- The reply ---- */

static grammar_fragment constraint(struct writer *w)
{
    const struct reply_demands *demands = w->demands;
    if (demands->gbnf)
        return grammar_gbnf(w->b, demands->gbnf, strlen(demands->gbnf));
    return demands->regex ? regex(w, demands->regex) : grammar_schema(w->b, w->schema, w->schema);
}

static grammar_fragment answer_with_tools(struct writer *w, grammar_fragment calls)
{
    const struct reply_format *format = w->syntax->format;
    enum marker opening = format->joiner ? REASONING_END : CALL_START; /* a call is a message of its own */
    grammar_fragment led = SEQUENCE(w, pattern(w, format->joiner), pattern(w, format->lead), calls);
    grammar_fragment start = grammar_repeat(w->b, marker(w, opening), !format->is_whole_answer, 1);
    grammar_fragment only_calls = SEQUENCE(w, start, led);
    if (w->demands->requires_call)
        return only_calls;
    if (w->schema) {
        grammar_fragment answer = constraint(w);
        grammar_require_texts(w->b, &answer, 1);
        return CHOICE(w, only_calls, answer);
    }
    if (format->is_whole_answer) /* whose text must then not begin as a call does */
        return CHOICE(
            w, only_calls, GRAMMAR_EMPTY,
            SEQUENCE(w, regex(w, "[ \\t\\r\\n]{0,8}[^{ \\t\\r\\n]"), grammar_free_text(w->b, NULL, 0, true)));
    struct grammar_delimiter delimiters[] = {delimiter(w, opening, led), {format->bare_start, -1, calls}};
    return grammar_free_text(w->b, delimiters, format->bare_start ? 2 : 1, true);
}

/* All but reasoning, from where that could begin or has ended. In a reply of messages, that is a header. */
static grammar_fragment with_header(struct writer *w, grammar_fragment answer, grammar_fragment calls)
{
    const struct reply_format *format = w->syntax->format;
    if (!format->joiner)
        return answer;
    grammar_fragment options[] = {SEQUENCE(w, pattern(w, format->answer), answer),
                                  SEQUENCE(w, pattern(w, format->lead), calls)};
    return w->demands->requires_call ? options[1] : grammar_choice(w->b, options, w->syntax->n_tools ? 2 : 1);
}

/* From after its opening marker to the reply's end. */
static grammar_fragment reasoning_before(struct writer *w, grammar_fragment answer, grammar_fragment calls)
{
    const struct reply_syntax *syntax = w->syntax;
    grammar_fragment gap = grammar_repeat(w->b, literal(w, "\n"), 0, syntax->max_gap);
    struct grammar_delimiter delimiters[2] = {
        delimiter(w, REASONING_END, SEQUENCE(w, gap, pattern(w, syntax->joiner), answer))};
    const char *lead = syntax->format->lead;
    bool may_call = syntax->n_tools && *syntax->call_opening;
    if (may_call && syntax->markers[CALL_START].token >= 0)
        delimiters[1] = delimiter(w, CALL_START, SEQUENCE(w, pattern(w, lead), calls));
    else if (may_call)
        delimiters[1] = (struct grammar_delimiter){syntax->call_opening, -1,
                                                   SEQUENCE(w, pattern(w, lead + plain_length(lead)), calls)};
    return grammar_free_text(w->b, delimiters, may_call ? 2 : 1, false);
}

static enum status write_reply(struct writer *w, struct reply_grammar *out,
                               const struct grammar_vocabulary *vocabulary)
{
    w->b = grammar_begin(vocabulary, w->err);
    w->culprit = NULL;
    grammar_fragment calls = GRAMMAR_EMPTY;
    if (w->syntax->n_tools && write_calls(w, &calls)) {
        struct error cause = *w->err;
        grammar_finish(&out->grammar, w->b, GRAMMAR_EMPTY);
        grammar_close(out->grammar);
        out->grammar = NULL;
        return (*w->err = cause).status;
    }
    grammar_fragment from[N_PHASES];
    from[AFTER_REASONING] = w->syntax->n_tools ? answer_with_tools(w, calls) : constraint(w);
    grammar_fragment rest = with_header(w, from[AFTER_REASONING], calls);
    from[IN_REASONING] = reasoning_before(w, rest, calls);
    from[BEFORE_REASONING] = CHOICE(w, SEQUENCE(w, pattern(w, w->syntax->thought), from[IN_REASONING]), rest);
    for (int phase = 0; phase < N_PHASES; phase++)
        from[phase] = SEQUENCE(w, grammar_token(w->b, out->selectors[phase]), from[phase]);
    return grammar_finish(&out->grammar, w->b, grammar_choice(w->b, from, N_PHASES));
}

/* ---- Compiling ---- */

/* No keyword of a tool that is not strict is a reason to refuse. Such a tool then takes any object. */
static bool loosen(struct writer *w, bool is_last_chance)
{
    bool loosens_all = is_last_chance || !w->culprit || w->err->status == ERR_LIMIT, has_changed = false;
    for (struct reply_tool *tool = w->syntax->tools; tool < w->syntax->tools + w->syntax->n_tools; tool++)
        if (!tool->is_strict && !tool->is_loose && (loosens_all || tool == w->culprit))
            has_changed = tool->is_loose = true;
    return has_changed;
}

static enum status write_loosening(struct writer *w, struct reply_grammar *out,
                                   const struct grammar_vocabulary *vocabulary)
{
    for (int attempt = 1; write_reply(w, out, vocabulary); attempt++) {
        struct error cause = *w->err;
        if (cause.status != ERR_MEMORY && loosen(w, attempt + 1 == MAX_ATTEMPTS))
            continue;
        return w->culprit ? fail(w->err, cause.status, "tool \"%.100s\": %s", w->culprit->name, cause.message)
                          : cause.status;
    }
    return STATUS_OK;
}

/* The parser must find in a call the very name that the grammar meant. */
static enum status check_tools(const struct reply_syntax *syntax, struct error *err)
{
    const struct reply_format *format = syntax->format;
    json_t *names = json_object();
    enum status status = STATUS_OK;
    for (const struct reply_tool *tool = syntax->tools; !status && tool < syntax->tools + syntax->n_tools;
         tool++) {
        const char *odd = tool->name;
        while ((unsigned char)*odd >= ' ' && !strchr("\"\\<>[", *odd) && !strchr(format->name_ends, *odd))
            odd++;
        const json_t *schema = tool->parameters;
        bool is_other_recipient = format->joiner && !format->recipient &&
                                  (!strcmp(tool->name, "self") || !strcmp(tool->name, "user"));
        if (*odd || *tool->name == ' ' || is_other_recipient)
            status = fail(err, ERR_UNSUPPORTED, "tool \"%.100s\": a call cannot be held to a name like this",
                          tool->name);
        else if (json_object_get(names, tool->name))
            status = fail(err, ERR_ARGUMENT, "tool \"%.100s\": two tools have this name", tool->name);
        else if (json_object_set_new(names, tool->name, json_null()))
            status = fail(err, ERR_MEMORY, "out of memory for the grammar");
        else if (tool->is_strict && schema &&
                 (!json_is_object(schema) || !(grammar_schema_types(schema, schema, NULL) & GRAMMAR_OBJECT)))
            status = fail(err, ERR_ARGUMENT, "tool \"%.100s\": its parameters must describe an object",
                          tool->name);
    }
    json_decref(names);
    return status;
}

static void choose_selectors(int32_t selectors[N_PHASES], const struct tokenizer_facts *facts)
{
    for (int32_t token = 0, n_chosen = 0; n_chosen < N_PHASES; token++) {
        bool ends_generation = false;
        for (int32_t i = 0; i < facts->n_stop_tokens; i++)
            ends_generation |= facts->stop_tokens[i] == token;
        if (!ends_generation)
            selectors[n_chosen++] = token;
    }
}

/* Then a line feed after the reasoning could be the answer's own, and the parser must not drop it. */
static enum status may_begin_with_line_feed(bool *may, const struct reply_grammar *compiled,
                                            const struct tokenizer *tokenizer, struct error *err)
{
    int32_t token = 0, n_tokens = tokenizer_facts(tokenizer)->n_tokens;
    while (token < n_tokens && !gguf_string_is(tokenizer_piece(tokenizer, token), "\n"))
        token++;
    struct grammar_matcher *m = NULL;
    grammar_state state = GRAMMAR_REJECTED;
    bool has_failed = grammar_matcher_open(&m, &state, compiled->grammar, err) ||
                      grammar_advance(m, &state, compiled->selectors[AFTER_REASONING], err) ||
                      (token < n_tokens && grammar_advance(m, &state, token, err));
    grammar_matcher_close(m);
    *may = state != GRAMMAR_REJECTED;
    return has_failed ? err->status : STATUS_OK;
}

static enum status compile(struct writer *w, struct reply_grammar *out,
                           const struct grammar_vocabulary *vocabulary)
{
    struct reply_syntax *syntax = w->syntax;
    bool needs_no_gap = false;
    syntax->max_gap = syntax->binds_answer && !*syntax->joiner ? 2 : 0;
    if (write_loosening(w, out, vocabulary) ||
        ((w->demands->regex || w->demands->gbnf) &&
         may_begin_with_line_feed(&needs_no_gap, out, syntax->tokenizer, w->err)))
        return w->err->status;
    if (!needs_no_gap)
        return STATUS_OK;
    grammar_close(out->grammar);
    out->grammar = NULL;
    syntax->max_gap = 0;
    return write_reply(w, out, vocabulary);
}

enum status reply_grammar_compile(struct reply_grammar *out, struct reply_syntax *syntax,
                                  const struct reply_demands *demands,
                                  const struct grammar_vocabulary *vocabulary, struct error *err)
{
    json_t *schema = NULL;
    if (check_tools(syntax, err) ||
        (demands->json_schema && load_json(&schema, demands->json_schema, "the schema", err)))
        return err->status;
    choose_selectors(out->selectors, tokenizer_facts(syntax->tokenizer));
    struct writer w = {.err = err, .syntax = syntax, .demands = demands, .schema = schema};
    w.calls = calloc(syntax->n_tools + 1, sizeof *w.calls);
    enum status status =
        w.calls ? compile(&w, out, vocabulary) : fail(err, ERR_MEMORY, "out of memory for the grammar");
    free(w.calls);
    json_decref(schema);
    return status;
}
