/* What the JSON Schema compiler's files share. A value must meet a list of terms, each from one schema.
 * terms.c gathers them through $ref and allOf, schema.c branches at anyOf and oneOf, and what is left is
 * written by type. Each distinct list becomes one rule, which is how recursion ends. */
#pragma once

#include "engine/text/grammar/expression.h"

#include <jansson.h>

enum role {
    ROLE_KEYWORDS, /* the schema's own, apart from those that name other schemas for the same value */
    ROLE_ANY_OF,   /* a branch has yet to be chosen */
    ROLE_ONE_OF,
    ROLE_VALUE,  /* not a schema, but what the value must equal */
    ROLE_MEMBER, /* not a schema, but the name of a member that an object must have */
};

struct term {
    union {
        const json_t *json;
        const char *name;
    };
    intptr_t role;
};
typedef VECTOR(struct term) term_vector;
typedef VECTOR(const json_t *) json_vector;

enum form {
    FORM_JSON,
    FORM_TAGGED, /* an object's members, in the compiler's tags */
    FORM_RAW,    /* one of their values */
};

struct job {
    term_vector terms;
    enum form form;
    unsigned types;
    int32_t node;
};

struct compiler {
    struct grammar_builder *b;
    struct arena *a;
    const json_t *root, *schema;
    const struct grammar_tags *tags;
    const struct grammar_delimiter *quote; /* NULL where strings and keys are JSON's */
    int draft;                             /* 4, 7 for 6 and 7, 2019 or 2020 */
    struct table inspected, references, rules, member_values;
    json_vector resources; /* that references begin in */
    VECTOR(struct job) jobs;
    int32_t space; /* a rule */
};

#define FOR_TERMS(term, terms)                                                                               \
    for (const struct term *(term) = (terms).at; (term) && (term) < (terms).at + (terms).n; (term)++)
#define FOR_MEMBERS(it, object)                                                                              \
    for (void *(it) = json_object_iter((json_t *)(object)); (it);                                            \
         (it) = json_object_iter_next((json_t *)(object), it))

static inline const json_t *term_keyword(const struct term *term, const char *keyword)
{
    return term->role == ROLE_KEYWORDS ? json_object_get(term->json, keyword) : NULL;
}

static inline struct gguf_string string_of(const json_t *string)
{
    return (struct gguf_string){json_string_value(string), json_string_length(string)};
}

/* It holds every integer and every real exactly. */
static inline long double number_of(const json_t *number)
{
    return json_is_integer(number) ? (long double)json_integer_value(number) : json_real_value(number);
}

static inline struct gguf_string text_of(const char *text)
{
    return (struct gguf_string){text, strlen(text)};
}

/* document.c */
_Noreturn __attribute__((format(printf, 4, 5))) void
compiler_refuse(struct compiler *c, const json_t *place, enum status status, const char *format, ...);
void document_survey(struct compiler *c);
const json_t *document_target(struct compiler *c, const json_t *schema);       /* of its $ref, or NULL */
const json_t *document_resolve(const json_t *resource, const char *reference); /* or NULL */
void document_blame(const json_t *root, const json_t *place, struct error *err);

/* keywords.c */
bool keywords_inspect(struct compiler *c, const json_t *schema); /* whether it needs a ROLE_KEYWORDS term */
void keywords_refuse_unenforced(struct compiler *c, term_vector terms, unsigned types);

/* types.c */
unsigned types_named(const json_t *type); /* by the keyword; 0 for a name that is unknown */
unsigned types_of_value(const json_t *value);
/* As grammar_schema_types, but it spends the arena's steps. */
unsigned types_within(const json_t *root, const json_t *schema, const char *key, struct arena *a);

/* terms.c */
void terms_add(struct compiler *c, term_vector *terms, const json_t *schema);  /* accepts NULL */
void terms_include(struct compiler *c, term_vector *terms, struct term added); /* unless it is there */
term_vector terms_copy(struct compiler *c, term_vector terms, const struct term *but);
unsigned terms_types(term_vector terms);
struct range terms_counts(term_vector terms, const char *min_keyword, const char *max_keyword);
/* Whether the terms list the values. If so, these are in every list. */
bool terms_values(struct compiler *c, json_vector *values, term_vector terms, bool heeds_const);
/* For each of an object's patternProperties in turn, its two readings; as a tuple that begins with `names`.
 */
expression terms_patterns(struct compiler *c, term_vector terms, expression names);
/* A member's terms. `matches` is that tuple's derivative after the name, which is NULL if it is not listed.
 * If validators may disagree on a pattern, READ_WIDE gives what any of them asks, and READ_NARROW what all
 * do. */
term_vector terms_of_member(struct compiler *c, term_vector terms, const char *name, expression matches,
                            enum reading reading);

/* choices.c. If an anyOf or oneOf is left among the terms, this gives the terms of each of its branches. */
typedef VECTOR(term_vector) branch_vector;
bool choices_split(struct compiler *c, branch_vector *branches, term_vector terms);

/* schema.c. The rule is filled in later. */
int32_t schema_rule(struct compiler *c, term_vector terms, enum form form, unsigned types);

/* strings.c, numbers.c, arrays.c and objects.c give a rule for the values of their type. */
int32_t strings_rule(struct compiler *c, const struct job *job);
int32_t strings_listed_rule(struct compiler *c, const struct job *job, json_vector values);
int32_t strings_quoted(struct compiler *c, int32_t raw); /* that rule, between the compiler's quotes */
expression strings_expression(struct compiler *c, term_vector terms);
int32_t numbers_rule(struct compiler *c, term_vector terms, bool has_fraction,
                     const json_t *only); /* or NULL */
int32_t arrays_rule(struct compiler *c, term_vector terms);
int32_t objects_rule(struct compiler *c, term_vector terms, bool is_tagged);

/* formats.c */
struct string_format {
    const char *name, *pattern; /* no pattern can enforce one that has none */
    int32_t max_length;         /* or 0 */
};
const struct string_format *format_named(const char *name); /* NULL for an annotation */
