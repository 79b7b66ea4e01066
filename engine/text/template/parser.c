/* Builds a template's tree by recursive descent. */
#include "engine/text/template/syntax.h"

/* From the loosest binding to the tightest. */
enum level {
    LEVEL_OR,
    LEVEL_AND,
    LEVEL_NOT,
    LEVEL_COMPARE,
    LEVEL_SUM,
    LEVEL_JOIN,
    LEVEL_PRODUCT,
    LEVEL_UNARY
};

static const struct infix {
    const char *spelling;
    enum level level;
    enum operation operation;
} infixes[] = {
    {.spelling = "or", .level = LEVEL_OR},
    {.spelling = "and", .level = LEVEL_AND},
    {"==", LEVEL_COMPARE, OP_EQUAL},
    {"!=", LEVEL_COMPARE, OP_UNEQUAL},
    {"<", LEVEL_COMPARE, OP_LESS},
    {"<=", LEVEL_COMPARE, OP_AT_MOST},
    {">", LEVEL_COMPARE, OP_GREATER},
    {">=", LEVEL_COMPARE, OP_AT_LEAST},
    {"in", LEVEL_COMPARE, OP_IN},
    {"not", LEVEL_COMPARE, OP_NOT_IN},
    {"+", LEVEL_SUM, OP_ADD},
    {"-", LEVEL_SUM, OP_SUBTRACT},
    {"~", LEVEL_JOIN, OP_JOIN},
    {"*", LEVEL_PRODUCT, OP_MULTIPLY},
    {"/", LEVEL_PRODUCT, OP_DIVIDE},
    {"//", LEVEL_PRODUCT, OP_FLOOR_DIVIDE},
    {"%", LEVEL_PRODUCT, OP_MODULO},
};

typedef struct node *parse_fn(struct lexer *l);
static struct node *parse_expression(struct lexer *l);
static struct node *parse_body(struct lexer *l, const char *enders, bool is_in_loop);

static bool sees(const struct lexer *l, const char *words)
{
    return (l->kind == LEX_NAME || l->kind == LEX_SIGN) && string_is_among(l->spelling, words);
}

static bool accept(struct lexer *l, const char *word)
{
    bool is_there = sees(l, word);
    if (is_there)
        lexer_next(l);
    return is_there;
}

static _Noreturn void refuse(const struct lexer *l, const char *wanted)
{
    if (l->kind == LEX_END)
        render_fail(l->r, ERR_FORMAT, "the template ends, expected %s", wanted);
    if (sees(l, "** * recursive"))
        render_fail(l->r, ERR_UNSUPPORTED, "\"%.*s\" is not supported here", STRING_PRINT(l->spelling));
    render_fail(l->r, ERR_FORMAT, "found \"%.*s\", expected %s", STRING_PRINT(l->spelling), wanted);
}

static void expect(struct lexer *l, const char *word)
{
    if (!accept(l, word))
        refuse(l, word);
}

static void expect_close(struct lexer *l)
{
    if (l->kind != LEX_CLOSE)
        refuse(l, "the end of the tag");
    lexer_next(l);
}

static struct node *make(struct lexer *l, enum node_kind kind, struct node *left)
{
    struct node *node = render_allocate(l->r, sizeof *node);
    *node = (struct node){.kind = kind, .line = l->r->line, .left = left};
    return node;
}

static struct node *make_literal(struct lexer *l, struct value value)
{
    struct node *node = make(l, NODE_LITERAL, NULL);
    node->value = value;
    return node;
}

static struct node *parse_named(struct lexer *l, enum node_kind kind, struct node *left)
{
    if (l->kind != LEX_NAME)
        refuse(l, "a name");
    struct node *node = make(l, kind, left);
    node->value = STRING(l->spelling);
    lexer_next(l);
    return node;
}

/* ---- Expressions ---- */

static struct node *parse_items(struct lexer *l, parse_fn *parse_item, const char *closer)
{
    struct node *first = NULL;
    for (struct node **link = &first; !sees(l, closer); link = &(*link)->next) {
        *link = parse_item(l);
        if (!accept(l, ","))
            break;
    }
    expect(l, closer);
    return first;
}

/* One item, or a tuple if a comma follows it. */
static struct node *parse_tuple(struct lexer *l, parse_fn *parse_item)
{
    struct node *item = parse_item(l);
    if (!sees(l, ","))
        return item;
    struct node *tuple = make(l, NODE_TUPLE, NULL);
    for (tuple->right = item; accept(l, ",") && l->kind != LEX_CLOSE && !sees(l, ")"); item = item->next)
        item->next = parse_item(l);
    return tuple;
}

static struct node *parse_entry(struct lexer *l)
{
    struct node *pair = make(l, NODE_PAIR, parse_expression(l));
    expect(l, ":");
    pair->right = parse_expression(l);
    return pair;
}

static struct node *parse_argument(struct lexer *l)
{
    struct node *node = parse_expression(l);
    if (node->kind != NODE_NAME || !accept(l, "="))
        return node;
    node = make(l, NODE_PAIR, node);
    node->right = parse_expression(l);
    return node;
}

static struct node *parse_primary(struct lexer *l)
{
    struct node *node;
    if (l->kind == LEX_LITERAL) {
        node = make_literal(l, l->literal);
        for (lexer_next(l);
             node->value.kind == KIND_STRING && l->kind == LEX_LITERAL && l->literal.kind == KIND_STRING;
             lexer_next(l))
            string_append(l->r, &node->value.string, l->literal.string);
    } else if (sees(l, "true True false False none None")) {
        node = make_literal(l, sees(l, "none None") ? NONE : BOOLEAN(sees(l, "true True")));
        lexer_next(l);
    } else if (l->kind == LEX_NAME) {
        node = parse_named(l, NODE_NAME, NULL);
    } else if (accept(l, "(")) {
        node = sees(l, ")") ? make(l, NODE_TUPLE, NULL) : parse_tuple(l, parse_expression);
        expect(l, ")");
    } else if (accept(l, "[")) {
        node = make(l, NODE_LIST, NULL);
        node->right = parse_items(l, parse_expression, "]");
    } else if (accept(l, "{")) {
        node = make(l, NODE_DICT, NULL);
        node->right = parse_items(l, parse_entry, "}");
    } else {
        refuse(l, "an expression");
    }
    return node;
}

static struct node *parse_bound(struct lexer *l)
{
    return sees(l, ": ]") ? make_literal(l, NONE) : parse_expression(l);
}

static struct node *parse_subscript(struct lexer *l, struct node *subject)
{
    struct node *node = make(l, NODE_ITEM, subject);
    node->right = sees(l, ":") ? make_literal(l, NONE) : parse_expression(l);
    if (accept(l, ":")) {
        node->kind = NODE_SLICE;
        node->right->next = parse_bound(l);
        node->right->next->next = accept(l, ":") ? parse_bound(l) : make_literal(l, NONE);
    }
    expect(l, "]");
    return node;
}

static struct node *parse_postfixes(struct lexer *l, struct node *node)
{
    for (;;) {
        if (accept(l, "[")) {
            node = parse_subscript(l, node);
        } else if (accept(l, "(")) {
            node = make(l, NODE_CALL, node);
            node->right = parse_items(l, parse_argument, ")");
        } else if (!accept(l, ".")) {
            return node;
        } else if (l->kind == LEX_LITERAL && l->literal.kind == KIND_INTEGER) {
            node = make(l, NODE_ITEM, node);
            node->right = parse_primary(l);
        } else {
            node = parse_named(l, NODE_ATTRIBUTE, node);
        }
    }
}

static struct node *parse_filter(struct lexer *l, struct node *subject)
{
    struct node *node = parse_named(l, NODE_FILTER, subject);
    node->right = accept(l, "(") ? parse_items(l, parse_argument, ")") : NULL;
    return node;
}

static struct node *parse_test(struct lexer *l, struct node *subject)
{
    bool is_negated = accept(l, "not");
    struct node *node = parse_named(l, NODE_TEST, subject);
    if (accept(l, "("))
        node->right = parse_items(l, parse_argument, ")");
    else if (l->kind == LEX_LITERAL || sees(l, "[ {") || (l->kind == LEX_NAME && !sees(l, "else or and")))
        node->right = parse_postfixes(l, parse_primary(l));
    return is_negated ? make(l, NODE_NOT, node) : node;
}

static struct node *parse_filters(struct lexer *l, struct node *node)
{
    for (;;) {
        if (accept(l, "|"))
            node = parse_filter(l, node);
        else if (accept(l, "is"))
            node = parse_test(l, node);
        else
            return node;
    }
}

/* A sign binds tighter than a filter, and is a product with 1 or -1. */
static struct node *parse_signed(struct lexer *l)
{
    if (!sees(l, "- +"))
        return parse_postfixes(l, parse_primary(l));
    struct node *node = make(l, NODE_BINARY, make_literal(l, INTEGER(sees(l, "-") ? -1 : 1)));
    node->operation = OP_MULTIPLY;
    lexer_next(l);
    render_descend(l->r);
    node->right = parse_signed(l);
    l->r->depth--;
    return node;
}

static const struct infix *find_infix(const struct lexer *l, enum level loosest)
{
    for (size_t i = 0; i < COUNT_OF(infixes); i++)
        if (infixes[i].level >= loosest && sees(l, infixes[i].spelling))
            return &infixes[i];
    return NULL;
}

static struct node *parse_operators(struct lexer *l, enum level loosest)
{
    render_descend(l->r);
    struct node *left = loosest <= LEVEL_NOT && accept(l, "not")
                            ? make(l, NODE_NOT, parse_operators(l, LEVEL_NOT))
                            : parse_filters(l, parse_signed(l));
    struct node *last_comparison = NULL;
    for (const struct infix *infix; (infix = find_infix(l, loosest));) {
        enum level level = infix->level;
        struct node *node = make(l,
                                 level == LEVEL_OR    ? NODE_OR
                                 : level == LEVEL_AND ? NODE_AND
                                                      : NODE_BINARY,
                                 NULL);
        node->operation = infix->operation;
        lexer_next(l);
        if (infix->operation == OP_NOT_IN)
            expect(l, "in");
        node->right = parse_operators(l, level + 1);
        if (level != LEVEL_COMPARE) {
            node->left = left;
            left = node;
        } else if (last_comparison) {
            last_comparison->next = node;
        } else {
            left = make(l, NODE_COMPARE, left);
            left->right = node;
        }
        last_comparison = level == LEVEL_COMPARE ? node : NULL;
    }
    l->r->depth--;
    return left;
}

static struct node *parse_expression(struct lexer *l)
{
    render_descend(l->r);
    struct node *node = parse_operators(l, LEVEL_OR);
    while (accept(l, "if")) {
        node = make(l, NODE_CHOICE, node);
        node->condition = parse_operators(l, LEVEL_OR);
        node->right = accept(l, "else") ? parse_expression(l) : make_literal(l, UNDEFINED);
    }
    l->r->depth--;
    return node;
}

/* ---- Statements. Each leaves the end of its last tag to parse_body. ---- */

static struct node *parse_target(struct lexer *l)
{
    struct node *name = parse_named(l, NODE_NAME, NULL);
    return accept(l, ".") ? parse_named(l, NODE_ATTRIBUTE, name) : name;
}

static struct node *parse_targets(struct lexer *l)
{
    bool has_brackets = accept(l, "(");
    struct node *node = parse_tuple(l, parse_target);
    if (has_brackets)
        expect(l, ")");
    return node;
}

static struct node *parse_parameter(struct lexer *l)
{
    struct node *pair = make(l, NODE_PAIR, parse_named(l, NODE_NAME, NULL));
    pair->right = accept(l, "=") ? parse_expression(l) : NULL;
    return pair;
}

/* From the end of the opening tag to the name in the next one, which must be among `enders`. */
static struct node *parse_branch(struct lexer *l, const char *enders, bool is_in_loop)
{
    expect_close(l);
    return parse_body(l, enders, is_in_loop);
}

static struct node *parse_last_branch(struct lexer *l, const char *ender, bool is_in_loop)
{
    struct node *body = parse_branch(l, ender, is_in_loop);
    expect(l, ender);
    return body;
}

static struct node *parse_if(struct lexer *l, bool is_in_loop)
{
    struct node *first = NULL, **link = &first;
    do {
        struct node *node = *link = make(l, NODE_IF, NULL);
        node->condition = parse_expression(l);
        node->body = parse_branch(l, "elif else endif", is_in_loop);
        link = &node->otherwise;
    } while (accept(l, "elif"));
    if (accept(l, "else"))
        *link = parse_branch(l, "endif", is_in_loop);
    expect(l, "endif");
    return first;
}

static struct node *parse_for(struct lexer *l, bool is_in_loop)
{
    struct node *node = make(l, NODE_FOR, parse_targets(l));
    expect(l, "in");
    node->right = parse_operators(l, LEVEL_OR);
    node->condition = accept(l, "if") ? parse_expression(l) : NULL;
    node->body = parse_branch(l, "else endfor", true);
    node->otherwise = accept(l, "else") ? parse_branch(l, "endfor", is_in_loop) : NULL;
    expect(l, "endfor");
    return node;
}

static struct node *parse_set(struct lexer *l)
{
    struct node *node = make(l, NODE_SET, parse_targets(l));
    if (accept(l, "=")) {
        node->right = parse_tuple(l, parse_expression);
    } else {
        struct node *capture = make(l, NODE_CAPTURE, NULL);
        node->right = parse_filters(l, capture);
        capture->body = parse_last_branch(l, "endset", false);
    }
    return node;
}

static struct node *parse_statement(struct lexer *l, bool is_in_loop)
{
    if (accept(l, "if"))
        return parse_if(l, is_in_loop);
    if (accept(l, "for"))
        return parse_for(l, is_in_loop);
    if (accept(l, "set"))
        return parse_set(l);
    if (accept(l, "macro")) {
        struct node *macro = parse_named(l, NODE_MACRO, NULL);
        expect(l, "(");
        macro->right = parse_items(l, parse_parameter, ")");
        macro->body = parse_last_branch(l, "endmacro", false);
        return macro;
    }
    if (accept(l, "generation")) { /* marks a reply for training, and prints it */
        struct node *capture = make(l, NODE_CAPTURE, NULL);
        capture->body = parse_last_branch(l, "endgeneration", false);
        return make(l, NODE_PRINT, capture);
    }
    if (accept(l, "filter")) {
        struct node *capture = make(l, NODE_CAPTURE, NULL);
        struct node *filtered = parse_filters(l, parse_filter(l, capture));
        capture->body = parse_last_branch(l, "endfilter", false);
        return make(l, NODE_PRINT, filtered);
    }
    if (is_in_loop && sees(l, "break continue"))
        return parse_named(l, sees(l, "break") ? NODE_BREAK : NODE_CONTINUE, NULL);
    if (sees(l, "autoescape block call extends from import include print raw with"))
        render_fail(l->r, ERR_UNSUPPORTED, "the statement \"%.*s\" is not supported",
                    STRING_PRINT(l->spelling));
    refuse(l, "a statement that can stand here");
}

static struct node *parse_body(struct lexer *l, const char *enders, bool is_in_loop)
{
    render_descend(l->r);
    struct node *first = NULL;
    for (struct node **link = &first; l->kind != LEX_END; link = &(*link)->next) {
        enum lexeme_kind kind = l->kind;
        if (kind == LEX_TEXT)
            *link = make(l, NODE_PRINT, make_literal(l, STRING(l->spelling)));
        lexer_next(l);
        if (kind == LEX_TEXT)
            continue;
        if (kind == LEX_OPEN_STATEMENT && sees(l, enders))
            break;
        *link = kind == LEX_OPEN_PRINT ? make(l, NODE_PRINT, parse_tuple(l, parse_expression))
                                       : parse_statement(l, is_in_loop);
        expect_close(l);
    }
    l->r->depth--;
    return first;
}

struct node *template_parse(struct render *r, struct gguf_string source)
{
    struct lexer l;
    lexer_start(&l, r, source);
    return parse_body(&l, "", false);
}
