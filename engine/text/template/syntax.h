/* A template's lexemes and its tree. */
#pragma once

#include "engine/text/template/internal.h"

enum lexeme_kind {
    LEX_END,
    LEX_TEXT,
    LEX_OPEN_PRINT,
    LEX_OPEN_STATEMENT,
    LEX_CLOSE,
    LEX_NAME,
    LEX_SIGN,
    LEX_LITERAL,
};

struct lexer {
    struct render *r;
    struct string source;
    const char *bytes; /* of the source, followed by a NUL */
    size_t at;
    char closer; /* the first byte of the open tag's end, or 0 outside tags */
    int n_braces, line;

    /* The current lexeme. */
    enum lexeme_kind kind;
    struct string spelling;
    struct value literal;
};

void lexer_start(struct lexer *l, struct render *r, struct gguf_string source);
void lexer_next(struct lexer *l);

/* Items, arguments and statements are chained by `next`. */
enum node_kind {
    NODE_LITERAL,   /* value */
    NODE_NAME,      /* value */
    NODE_LIST,      /* [right...] */
    NODE_TUPLE,     /* (right...) */
    NODE_DICT,      /* {right...}, of pairs */
    NODE_PAIR,      /* left: right; also a named argument, or a parameter and its default */
    NODE_ATTRIBUTE, /* left.value */
    NODE_ITEM,      /* left[right] */
    NODE_SLICE,     /* left[right...], always three */
    NODE_CALL,      /* left(right...) */
    NODE_FILTER,    /* left | value(right...) */
    NODE_TEST,      /* left is value(right...) */
    NODE_NOT,       /* not left */
    NODE_AND,       /* left and right */
    NODE_OR,        /* left or right */
    NODE_BINARY,    /* left operation right */
    NODE_COMPARE,   /* left right..., a chain of binary nodes without a left */
    NODE_CHOICE,    /* left if condition else right */
    NODE_CAPTURE,   /* what body prints */

    NODE_PRINT, /* left */
    NODE_IF,    /* if condition: body, else: otherwise */
    NODE_FOR,   /* for left in right if condition: body, else: otherwise */
    NODE_SET,   /* left = right */
    NODE_MACRO, /* value(right...): body */
    NODE_BREAK,
    NODE_CONTINUE,
};

struct node {
    enum node_kind kind;
    enum operation operation;
    int line;
    struct value value;
    struct node *left, *right, *condition, *body, *otherwise, *next;
};

struct node *template_parse(struct render *r, struct gguf_string source);
struct string template_evaluate(struct render *r, const struct node *body, const struct dict *variables);
