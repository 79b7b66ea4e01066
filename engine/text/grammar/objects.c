/* The objects that meet a list of terms. Listed members come in the schema's order, and any others after
 * them. */
#include "engine/text/grammar/schema.h"

#include <stdlib.h>

enum { NO_RULE = -1 };

struct member {
    struct gguf_string name;
    bool is_required;
    int32_t rule;
};

struct object {
    struct compiler *c;
    term_vector terms;
    bool is_tagged;
    enum spelling key_spelling;
    struct table names;
    VECTOR(struct member) members;
};

static void list_name(struct object *o, struct gguf_string name, bool is_required)
{
    int32_t index = table_intern(o->c->a, &o->names, name.bytes, name.length)->index;
    if (index == o->members.n)
        PUSH(o->c->a, o->members, {.name = name});
    o->members.at[index].is_required |= is_required;
}

static int compare_names(const void *a, const void *b)
{
    return strcasecmp(((const struct member *)a)->name.bytes, ((const struct member *)b)->name.bytes);
}

static void list_members(struct object *o)
{
    FOR_TERMS (term, o->terms)
        FOR_MEMBERS (it, term->role == ROLE_VALUE ? term->json : NULL)
            list_name(o, text_of(json_object_iter_key(it)), true);
    FOR_TERMS (term, o->terms) {
        const json_t *properties = term_keyword(term, "properties");
        FOR_MEMBERS (it, properties)
            list_name(o, text_of(json_object_iter_key(it)), false);
    }
    FOR_TERMS (term, o->terms) {
        const json_t *required = term_keyword(term, "required");
        if (term->role == ROLE_MEMBER)
            list_name(o, text_of(term->name), true);
        for (size_t i = 0; i < json_array_size(required); i++)
            list_name(o, string_of(json_array_get(required, i)), true);
    }
}

/* What follows a member's name. */
static int32_t after_name(struct object *o, const char *name, expression matches)
{
    struct compiler *c = o->c;
    struct grammar_builder *b = c->b;
    unsigned types = GRAMMAR_ANY_TYPE;
    if (o->is_tagged && name) /* the reader's view of it */
        types = types_within(c->root, c->schema, name, c->a);
    term_vector terms = terms_of_member(c, o->terms, name, matches, READ_WIDE);
    int32_t value = schema_rule(c, terms, o->is_tagged ? FORM_RAW : FORM_JSON, types);
    int32_t *node = &table_intern(c->a, &c->member_values, &value, sizeof value)->value;
    if (!*node && o->is_tagged) {
        int32_t end = graph_text(b, c->tags->after_value, graph_text(b, c->tags->gap, NODE_END));
        *node = graph_text(b, c->tags->after_key,
                           graph_text(b, c->tags->before_value, graph_call(b, value, end)));
    } else if (!*node) {
        int32_t after_colon = graph_text(b, " ", value);
        graph_jump(b, after_colon, value);
        *node = graph_text(b, ":", after_colon);
    }
    return *node;
}

static int32_t after_other_name(void *context, expression matches)
{
    struct object *o = context;
    int32_t rest = after_name(o, NULL, matches);
    return o->key_spelling == SPELL_RAW ? rest : graph_text(o->c->b, "\"", rest);
}

/* A rule for a member that is not listed. Names are compared as characters, so no escape disguises one. */
static int32_t other_member_rule(struct object *o, expression names)
{
    struct compiler *c = o->c;
    struct grammar_builder *b = c->b;
    expression patterns = terms_patterns(c, o->terms, b->anything);
    if (patterns->n_operands == 1 && !terms_types(terms_of_member(c, o->terms, NULL, patterns, READ_WIDE)))
        return NO_RULE;
    expression_vector listed = {0};
    for (int32_t i = 0; i < o->members.n; i++)
        PUSH(c->a, listed, expression_literal(b, o->members.at[i].name));
    names =
        expression_and(b, names, expression_not(b, expression_list(b, EXPRESSION_OR, listed.at, listed.n)));
    if (o->key_spelling == SPELL_RAW) {
        range_vector banned = {0};
        PUSH(c->a, banned, {0, 0x1f});
        for (const char *at = c->quote ? GRAMMAR_NOT_BARE : (char[2]){*c->tags->after_key}; *at; at++)
            PUSH(c->a, banned, {*at, *at});
        expression allowed = expression_set(b, charset_complement(c->a, charset_from(c->a, banned)));
        names = expression_and(b, names, expression_repeat(b, allowed, 1, GRAMMAR_UNBOUNDED));
    }
    return graph_text(b,
                      o->is_tagged ? c->tags->before_key
                      : c->quote   ? ""
                                   : "\"",
                      text_graph(b, terms_patterns(c, o->terms, names), GRAMMAR_UNBOUNDED, o->key_spelling,
                                 after_other_name, o));
}

static bool can_be_bare(const char *name)
{
    const char *end = name;
    while ((unsigned char)*end >= ' ' && !strchr(GRAMMAR_NOT_BARE, *end))
        end++;
    return *name && !*end;
}

static void add_member_rules(struct object *o, expression names)
{
    struct compiler *c = o->c;
    struct grammar_builder *b = c->b;
    expression patterns = terms_patterns(c, o->terms, b->anything);
    for (int32_t i = 0; i < o->members.n; i++) {
        struct member *member = &o->members.at[i];
        struct gguf_string name = member->name;
        member->rule = graph_node(b);
        if (o->is_tagged                 ? strchr(name.bytes, *c->tags->after_key)
            : c->quote && c->quote->text ? strstr(name.bytes, c->quote->text)
                                         : NULL)
            arena_fail(c->a, ERR_UNSUPPORTED, "the name \"%.*s\" is not supported in this model's calls",
                       GGUF_PRINT(name));
        if (!expression_may_end(expression_after(b, names, name)))
            continue;
        int32_t rest = after_name(o, name.bytes,
                                  patterns->n_operands > 1 ? expression_after(b, patterns, name) : patterns);
        if (c->quote && !can_be_bare(name.bytes))
            member->rule = graph_call(b, strings_quoted(c, graph_text(b, name.bytes, NODE_END)), rest);
        else
            graph_jump(b, spell_string(b, member->rule, name, o->key_spelling), rest);
        if (o->is_tagged)
            member->rule = graph_text(b, c->tags->before_key, member->rule);
    }
}

/* The ways on from one place in the list of members, with some count of them written. */
struct place {
    int32_t member; /* where one must come next */
    bool may_close;
};

/* After a member: the end, or a separator and another member. */
static int32_t after_member(struct object *o, struct place place, int32_t close)
{
    struct grammar_builder *b = o->c->b;
    int32_t node = o->is_tagged ? graph_text(b, "", place.member)
                                : graph_text(b, ",", graph_call(b, o->c->space, place.member));
    if (place.may_close)
        graph_jump(b, node, close);
    return node;
}

/* Unlisted members may repeat a name, so together they count as one towards a minimum. */
static struct place after_listed(struct object *o, int32_t other, struct range count, int32_t n_written,
                                 int32_t close)
{
    struct grammar_builder *b = o->c->b;
    if (other == NO_RULE || n_written + 1 < count.low || n_written >= count.high)
        return (struct place){graph_node(b), n_written >= count.low};
    int32_t another = after_member(o, (struct place){other, false}, close);
    int32_t most = count.high == GRAMMAR_UNBOUNDED ? count.high : count.high - n_written - 1;
    return (struct place){graph_call(b, other, graph_call(b, graph_repeat(b, another, 0, most), close)),
                          n_written >= count.low};
}

int32_t objects_rule(struct compiler *c, term_vector terms, bool is_tagged)
{
    struct grammar_builder *b = c->b;
    const json_t *schema = b->place;
    struct object o = {.c = c,
                       .terms = terms,
                       .is_tagged = is_tagged,
                       .key_spelling = is_tagged || c->quote ? SPELL_RAW : SPELL_JSON};
    term_vector name_terms = {0};
    FOR_TERMS (term, terms)
        terms_add(c, &name_terms, term_keyword(term, "propertyNames"));
    expression names = strings_expression(c, name_terms);
    list_members(&o);
    if (c->quote && o.members.n) /* as this dialect's template shows them to the model */
        qsort(o.members.at, o.members.n, sizeof *o.members.at, compare_names);
    add_member_rules(&o, names);
    int32_t other = other_member_rule(&o, names);
    b->place = schema;

    struct range count = terms_counts(terms, "minProperties", "maxProperties");
    if (count.low > count.high || (count.low > o.members.n && other == NO_RULE))
        return graph_node(b);
    if (count.low > o.members.n + 1)
        arena_fail(c->a, ERR_UNSUPPORTED,
                   "minProperties is not supported where it needs two members that are not listed");
    /* Without a maximum, counts past the minimum are all alike. */
    int32_t top = MIN(o.members.n, count.high == GRAMMAR_UNBOUNDED ? count.low : count.high);
    int32_t brace = is_tagged ? NODE_END : graph_text(b, "}", NODE_END);
    int32_t close = is_tagged ? NODE_END : graph_call(b, c->space, brace);
    struct place *places = arena_allocate(c->a, (top + 1) * sizeof *places); /* by the count written */
    for (int32_t n = 0; n <= top; n++)
        places[n] = after_listed(&o, other, count, n, close);
    for (int32_t i = o.members.n - 1; i >= 0; i--) {
        const struct member *member = &o.members.at[i];
        for (int32_t n = 0; n <= MIN(top, i); n++) {
            int32_t node = n < count.high
                               ? graph_call(b, member->rule, after_member(&o, places[MIN(n + 1, top)], close))
                               : graph_node(b);
            if (!member->is_required)
                graph_jump(b, node, places[n].member);
            places[n] = (struct place){node, places[n].may_close && !member->is_required};
        }
    }
    int32_t first = graph_text(b, "", places[0].member);
    if (places[0].may_close)
        graph_jump(b, first, brace);
    return is_tagged ? first : graph_text(b, "{", graph_call(b, c->space, first));
}
