/* Compiles what a reply must look like to an automaton over bytes and tokens, which matcher.h runs.
 * docs/grammars.md has the subsets and the limits.
 *
 * A builder makes fragments and joins them. It belongs to one thread, and shares nothing with other builders.
 * It remembers its first failure, after which calls do nothing, so only grammar_finish needs checking.
 * Malformed input is ERR_ARGUMENT, what cannot be enforced ERR_UNSUPPORTED, and too much ERR_LIMIT. */
#pragma once

#include "engine/text/grammar/vocabulary.h"

struct json_t;
struct grammar;
struct grammar_builder;

/* A set of texts. It may be used any number of times, in the builder that made it. */
typedef int32_t grammar_fragment;
enum {
    GRAMMAR_EMPTY = 0,   /* the empty text */
    GRAMMAR_FAILED = -1, /* what every call returns from the first failure on; `err` is filled by then */
    GRAMMAR_UNBOUNDED = INT32_MAX,
};

/* `err` must live until grammar_finish, and `vocabulary` as long as the grammar. Nothing else is borrowed
 * past a call. Without memory this gives NULL, which the other calls accept as a builder that has failed. */
struct grammar_builder *grammar_begin(const struct grammar_vocabulary *vocabulary, struct error *err);
/* Frees the builder, whatever happens. A grammar that allows no text at all is ERR_ARGUMENT. The result is
 * immutable, so threads may share it. */
enum status grammar_finish(struct grammar **out, struct grammar_builder *b, grammar_fragment whole);
/* A choice silently loses an option that allows no text. This makes such a fragment the builder's failure,
 * and returns its index, or else -1. It takes a pass over all that has been built. */
int32_t grammar_require_texts(struct grammar_builder *b, const grammar_fragment *fragments,
                              size_t n_fragments);
void grammar_close(struct grammar *grammar); /* accepts NULL */

/* These bytes, however tokens divide them. */
grammar_fragment grammar_literal(struct grammar_builder *b, const char *bytes, size_t n_bytes);
/* This very token, with or without bytes. One that ends generation is refused: those follow any whole text.
 */
grammar_fragment grammar_token(struct grammar_builder *b, int32_t token);
grammar_fragment grammar_sequence(struct grammar_builder *b, const grammar_fragment *parts, size_t n_parts);
grammar_fragment grammar_choice(struct grammar_builder *b, const grammar_fragment *options, size_t n_options);
grammar_fragment grammar_repeat(struct grammar_builder *b, grammar_fragment part, int32_t min, int32_t max);

struct grammar_delimiter {
    const char *text;      /* or NULL for `token` */
    int32_t token;         /* one that has bytes stands for those bytes, however tokens divide them */
    grammar_fragment then; /* what follows the delimiter */
};

/* Free text: any tokens but those that end generation, up to and including the first delimiter, and then that
 * delimiter's `then`. With `may_end`, the text may also end before any delimiter. So no delimiters and
 * `may_end` allow everything. */
grammar_fragment grammar_free_text(struct grammar_builder *b, const struct grammar_delimiter *delimiters,
                                   size_t n_delimiters, bool may_end);

/* A regular expression, which the whole text must match. */
grammar_fragment grammar_regex(struct grammar_builder *b, const char *source, size_t n_bytes);
/* llama.cpp's GBNF, from its rule `root`. */
grammar_fragment grammar_gbnf(struct grammar_builder *b, const char *source, size_t n_bytes);

/* A JSON value that is valid under `schema`, with no white space around it. References are resolved in
 * `root`, which is `schema` or holds it. Messages give places as JSON Pointers into `root`. */
grammar_fragment grammar_schema(struct grammar_builder *b, const struct json_t *root,
                                const struct json_t *schema);
/* The objects among those. A NULL schema allows any. */
grammar_fragment grammar_object(struct grammar_builder *b, const struct json_t *root,
                                const struct json_t *schema);

/* Writes a member as before_key KEY after_key before_value VALUE after_value gap. */
struct grammar_tags {
    const char *before_key, *after_key;           /* "<parameter=", ">" */
    const char *before_value, *after_value, *gap; /* "\n", "\n</parameter>", "\n" */
};

/* The members of an object that is valid under `schema`, one after another, with nothing around or between
 * them. Keys and string values are raw text, and other values are JSON. No key holds the first character
 * of after_key, no unlisted key a control character, and no raw string after_value.
 *
 * To read a value back, take it as JSON if it parses as one of the member's grammar_schema_types other than a
 * string, and else as a raw string. No raw string is allowed that this rule would misread. */
grammar_fragment grammar_tagged_members(struct grammar_builder *b, const struct json_t *root,
                                        const struct json_t *schema, const struct grammar_tags *tags);

/* The characters that a key cannot hold without quotes, beside control characters. */
#define GRAMMAR_NOT_BARE " \",:<[]{}"

/* An object that is valid under `schema`, in a dialect of JSON: a string is raw text between
 * two of `quote`, whose `then` is not used. Keys are bare where they can be, and in alphabetical order. */
grammar_fragment grammar_quoted_object(struct grammar_builder *b, const struct json_t *root,
                                       const struct json_t *schema, const struct grammar_delimiter *quote);

enum grammar_type {
    GRAMMAR_NULL = 1,
    GRAMMAR_BOOLEAN = 2,
    GRAMMAR_INTEGER = 4,
    GRAMMAR_FRACTION = 8, /* "number" is this and GRAMMAR_INTEGER */
    GRAMMAR_STRING = 16,
    GRAMMAR_ARRAY = 32,
    GRAMMAR_OBJECT = 64,
    GRAMMAR_ANY_TYPE = 127,
};

/* The types that a value under `schema` may have, or with `key` those of that member of it. It sees through
 * $ref, allOf, anyOf, oneOf, enum and const. What it cannot follow, NULL included, rules out no type. */
unsigned grammar_schema_types(const struct json_t *root, const struct json_t *schema, const char *key);
