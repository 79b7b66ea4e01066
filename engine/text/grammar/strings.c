/* The strings that meet a list of terms. */
#include "engine/text/grammar/schema.h"

/* The automaton counts the largest length, so that needs no states. */
struct strings {
    expression pattern;
    intptr_t max_length, spelling;
};

static struct strings gather(struct compiler *c, term_vector terms)
{
    struct grammar_builder *b = c->b;
    struct range length = terms_counts(terms, "minLength", "maxLength");
    expression e = expression_length(b, length.low, GRAMMAR_UNBOUNDED);
    FOR_TERMS (term, terms) {
        const json_t *pattern = term_keyword(term, "pattern");
        const struct string_format *format = format_named(json_string_value(term_keyword(term, "format")));
        if (pattern || format)
            b->place = term->json;
        if (pattern)
            e = expression_and(b, e, regex_read(b, string_of(pattern), READ_NARROW, true));
        if (format && !format->pattern)
            compiler_refuse(c, term->json, ERR_UNSUPPORTED, "the format %s is not supported", format->name);
        if (format)
            e = expression_and(b, e, regex_of(b, format->pattern));
        if (format && format->max_length)
            length.high = MIN(length.high, format->max_length);
    }
    return (struct strings){e, length.high, SPELL_JSON};
}

#define PADDED(pattern) "[ \\t\\r\\n]*(" pattern ")[ \\t\\r\\n]*"

/* A raw string does not hold the text that ends it. Without quotes, it does not look like JSON of another
 * type that its member may have. */
static struct strings gather_in_form(struct compiler *c, const struct job *job)
{
    static const struct {
        unsigned types;
        const char *pattern;
    } lookalikes[] = {
        {GRAMMAR_NULL, PADDED("null")},
        {GRAMMAR_BOOLEAN, PADDED("true|false")},
        {GRAMMAR_INTEGER | GRAMMAR_FRACTION, PADDED("-?(0|[1-9][0-9]*)(\\.[0-9]+)?([eE][-+]?[0-9]+)?")},
        {GRAMMAR_ARRAY, PADDED("\\[[\\s\\S]*\\]")},
        {GRAMMAR_OBJECT, PADDED("\\{[\\s\\S]*\\}")},
    };
    struct grammar_builder *b = c->b;
    struct strings s = gather(c, job->terms);
    if (job->form != FORM_RAW && !c->quote)
        return s;
    const char *end = c->quote ? c->quote->text : c->tags->after_value;
    expression banned = end ? expression_containing(b, expression_literal(b, text_of(end))) : b->nothing;
    s = (struct strings){expression_and(b, s.pattern, expression_not(b, banned)), s.max_length, SPELL_RAW};
    for (size_t i = 0; !c->quote && i < COUNT_OF(lookalikes); i++)
        if (job->types & lookalikes[i].types)
            s.pattern = expression_and(b, s.pattern, expression_not(b, regex_of(b, lookalikes[i].pattern)));
    return s;
}

static int32_t quote_before(struct compiler *c, int32_t to)
{
    return c->quote->text ? graph_text(c->b, c->quote->text, to) : graph_token(c->b, c->quote->token, to);
}

int32_t strings_quoted(struct compiler *c, int32_t raw)
{
    return quote_before(c, graph_call(c->b, raw, quote_before(c, NODE_END)));
}

int32_t strings_rule(struct compiler *c, const struct job *job)
{
    struct grammar_builder *b = c->b;
    struct strings s = gather_in_form(c, job);
    int32_t *rule = &table_intern(c->a, &b->texts, &s, sizeof s)->value;
    if (!*rule) {
        *rule = text_graph(b, s.pattern, (int32_t)s.max_length, s.spelling, NULL, NULL);
        if (s.spelling == SPELL_JSON)
            *rule = graph_text(b, "\"", graph_call(b, *rule, graph_text(b, "\"", NODE_END)));
    }
    return c->quote ? strings_quoted(c, *rule) : *rule;
}

static expression with_max_length(struct grammar_builder *b, struct strings s)
{
    return expression_and(b, s.pattern, expression_length(b, 0, (int32_t)s.max_length));
}

int32_t strings_listed_rule(struct compiler *c, const struct job *job, json_vector values)
{
    struct strings s = gather_in_form(c, job);
    expression allowed = with_max_length(c->b, s);
    int32_t rule = graph_node(c->b);
    for (int32_t i = 0; i < values.n; i++)
        if (json_is_string(values.at[i]) &&
            expression_may_end(expression_after(c->b, allowed, string_of(values.at[i]))))
            graph_jump(c->b, spell_string(c->b, rule, string_of(values.at[i]), s.spelling), NODE_END);
    return c->quote ? strings_quoted(c, rule) : rule;
}

expression strings_expression(struct compiler *c, term_vector terms)
{
    struct grammar_builder *b = c->b;
    expression_vector options = {0};
    branch_vector branches;
    json_vector values;
    if (!(terms_types(terms) & GRAMMAR_STRING))
        return b->nothing;
    if (choices_split(c, &branches, terms)) {
        arena_descend(c->a);
        for (int32_t i = 0; i < branches.n; i++)
            PUSH(c->a, options, strings_expression(c, branches.at[i]));
        c->a->depth--;
        return expression_list(b, EXPRESSION_OR, options.at, options.n);
    }
    keywords_refuse_unenforced(c, terms, GRAMMAR_STRING);
    expression e = with_max_length(b, gather(c, terms));
    if (!terms_values(c, &values, terms, true))
        return e;
    for (int32_t i = 0; i < values.n; i++)
        if (json_is_string(values.at[i]))
            PUSH(c->a, options, expression_literal(b, string_of(values.at[i])));
    return expression_and(b, e, expression_list(b, EXPRESSION_OR, options.at, options.n));
}
