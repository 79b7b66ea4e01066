/* Compiles a JSON Schema. Rules wait in a queue, so that a long chain of schemas needs no deep recursion. */
#include "engine/text/grammar/schema.h"

enum { MAX_INDENT = 32 };

int32_t schema_rule(struct compiler *c, term_vector terms, enum form form, unsigned types)
{
    term_vector key = terms_copy(c, terms, NULL);
    PUSH(c->a, key, {{NULL}, (intptr_t)(types << 2 | form)});
    int32_t *rule = &table_intern(c->a, &c->rules, key.at, key.n * sizeof *key.at)->value;
    if (!*rule) {
        *rule = graph_node(c->b);
        PUSH(c->a, c->jobs, {terms, form, types, *rule});
    }
    return *rule;
}

/* Nothing, a space, or a line break and an indent. Without a bound, a model could write it for ever. */
static int32_t space_rule(struct grammar_builder *b)
{
    int32_t blank = graph_text(b, " ", NODE_END), rule = graph_text(b, " ", NODE_END);
    graph_jump(b, blank, graph_text(b, "\t", NODE_END));
    graph_jump(b, rule, graph_text(b, "\n", graph_repeat(b, blank, 0, MAX_INDENT)));
    graph_jump(b, rule, NODE_END);
    return rule;
}

static void add_listed(struct compiler *c, const struct job *job, unsigned types, json_vector values)
{
    struct grammar_builder *b = c->b;
    bool has_strings = false;
    for (int32_t i = 0; i < values.n; i++) {
        const json_t *value = values.at[i];
        if (!(types_of_value(value) & types))
            continue;
        keywords_refuse_unenforced(c, job->terms, types_of_value(value));
        if (json_is_string(value)) {
            has_strings = true;
        } else if (json_is_number(value)) {
            graph_jump(b, job->node,
                       numbers_rule(c, job->terms, json_is_real(value) && types & GRAMMAR_FRACTION, value));
        } else if (json_is_array(value) || json_is_object(value)) {
            term_vector terms = terms_copy(c, job->terms, NULL);
            PUSH(c->a, terms, {{value}, ROLE_VALUE});
            graph_jump(b, job->node,
                       json_is_array(value) ? arrays_rule(c, terms)
                                            : objects_rule(c, terms, job->form == FORM_TAGGED));
        } else {
            graph_jump(b, job->node,
                       graph_text(b,
                                  json_is_null(value)   ? "null"
                                  : json_is_true(value) ? "true"
                                                        : "false",
                                  NODE_END));
        }
    }
    if (has_strings)
        graph_jump(b, job->node, strings_listed_rule(c, job, values));
}

static void add_types(struct compiler *c, const struct job *job, unsigned types)
{
    struct grammar_builder *b = c->b;
    keywords_refuse_unenforced(c, job->terms, types);
    if (types & GRAMMAR_OBJECT)
        graph_jump(b, job->node, objects_rule(c, job->terms, job->form == FORM_TAGGED));
    if (types & GRAMMAR_ARRAY)
        graph_jump(b, job->node, arrays_rule(c, job->terms));
    if (types & GRAMMAR_STRING)
        graph_jump(b, job->node, strings_rule(c, job));
    if (types & GRAMMAR_INTEGER)
        graph_jump(b, job->node, numbers_rule(c, job->terms, types & GRAMMAR_FRACTION, NULL));
    if (types & GRAMMAR_BOOLEAN) {
        graph_jump(b, job->node, graph_text(b, "true", NODE_END));
        graph_jump(b, job->node, graph_text(b, "false", NODE_END));
    }
    if (types & GRAMMAR_NULL)
        graph_jump(b, job->node, graph_text(b, "null", NODE_END));
}

static void do_job(struct compiler *c, struct job job)
{
    unsigned types = job.types & terms_types(job.terms);
    branch_vector branches;
    json_vector values;
    arena_spend(c->a, 16 + 16 * (size_t)job.terms.n);
    if (!types)
        return;
    c->b->place = job.terms.n && job.terms.at->role != ROLE_MEMBER && json_is_object(job.terms.at->json)
                      ? job.terms.at->json
                      : c->schema;
    if (choices_split(c, &branches, job.terms)) {
        for (int32_t i = 0; i < branches.n; i++)
            graph_jump(c->b, job.node, schema_rule(c, branches.at[i], job.form, job.types));
    } else if (terms_values(c, &values, job.terms, true)) {
        add_listed(c, &job, types, values);
    } else {
        add_types(c, &job, types);
    }
}

static NOINLINE int32_t compile(struct compiler *c, enum form form, unsigned types)
{
    term_vector terms = {0};
    c->a = &c->b->arena;
    c->b->place = NULL;
    expression_prepare(c->b);
    document_survey(c);
    c->space = space_rule(c->b);
    terms_add(c, &terms, c->schema);
    int32_t rule = schema_rule(c, terms, form, types);
    for (int32_t i = 0; i < c->jobs.n; i++)
        do_job(c, c->jobs.at[i]);
    return rule;
}

static NOINLINE grammar_fragment attempt(struct compiler *c, enum form form, unsigned types)
{
    BUILDER_ENTER(c->b);
    return compile(c, form, types);
}

static grammar_fragment compile_or_blame(struct compiler c, enum form form, unsigned types)
{
    bool had_failed = !c.b || c.b->arena.has_failed;
    grammar_fragment fragment = attempt(&c, form, types);
    if (fragment == GRAMMAR_FAILED && !had_failed)
        document_blame(c.root, c.b->place, c.b->arena.err);
    return fragment;
}

grammar_fragment grammar_schema(struct grammar_builder *b, const json_t *root, const json_t *schema)
{
    return compile_or_blame((struct compiler){.b = b, .root = root, .schema = schema}, FORM_JSON,
                            GRAMMAR_ANY_TYPE);
}

grammar_fragment grammar_object(struct grammar_builder *b, const json_t *root, const json_t *schema)
{
    return compile_or_blame((struct compiler){.b = b, .root = root, .schema = schema}, FORM_JSON,
                            GRAMMAR_OBJECT);
}

grammar_fragment grammar_tagged_members(struct grammar_builder *b, const json_t *root, const json_t *schema,
                                        const struct grammar_tags *tags)
{
    return compile_or_blame((struct compiler){.b = b, .root = root, .schema = schema, .tags = tags},
                            FORM_TAGGED, GRAMMAR_OBJECT);
}

grammar_fragment grammar_quoted_object(struct grammar_builder *b, const json_t *root, const json_t *schema,
                                       const struct grammar_delimiter *quote)
{
    return compile_or_blame((struct compiler){.b = b, .root = root, .schema = schema, .quote = quote},
                            FORM_JSON, GRAMMAR_OBJECT);
}
