/* What the interpreter's files share. render.c has variables.c read the JSON, lexer.c and parser.c build a
 * tree, and evaluate.c walk it. The other files give values the behaviour that they have in Python.
 *
 * A rendering takes its memory from blocks that are freed together. So a failure needs no cleaning up, and
 * render_fail jumps straight back to render.c: no function here returns a status. */
#pragma once

#include "engine/text/template/template.h"

#include <locale.h>
#include <setjmp.h>
#include <string.h>

/* docs/templates.md repeats these. Steps and memory grow with the variables, so that a long conversation has
 * room and a runaway template is still stopped early. */
enum {
    MAX_TEMPLATE_BYTES = 1 << 20,
    MAX_VARIABLES_BYTES = 1 << 26,
    MAX_JSON_VALUES = 1 << 22,
    MAX_JSON_DEPTH = 128,
    MAX_STRING_BYTES = 1 << 26, /* the output is a string too */
    MAX_RANGE = 100000,         /* as in Jinja's sandbox */
    MAX_DEPTH = 256,
    BASE_STEPS = 1 << 23,
    STEPS_PER_BYTE = 64,
    BASE_MEMORY = 1 << 27,
    MEMORY_PER_BYTE = 256,
    MAX_MEMORY = INT32_MAX,
    BYTES_PER_STEP = 32, /* of copying, comparing or searching */
};

struct render {
    jmp_buf way_out;
    struct error *err;
    int line; /* of the template, for messages; 0 outside it */
    int depth;
    size_t steps_left, memory_left;
    struct block *blocks;
    struct json_t *json;
    struct unicode *unicode; /* made on first use */
};

/* Strings and lists are views of stores that only grow. Slicing copies nothing, and neither does appending
 * to the view that ends where its store does, which keeps `a = a + b` in a loop linear. Zeroed, they are
 * empty. Each byte of a string carries a mark: is it data, or the template's own? */
struct string {
    struct string_store *store;
    uint32_t start, length;
};

struct list {
    struct list_store *store;
    uint32_t start, length;
};

enum kind {
    KIND_UNDEFINED, /* `string` is the name that was missing */
    KIND_NONE,
    KIND_BOOLEAN, /* in `integer` */
    KIND_INTEGER,
    KIND_FLOAT,
    KIND_STRING,
    KIND_LIST,
    KIND_TUPLE,
    KIND_VIEW,      /* a `list` from range() or a dict's methods */
    KIND_GENERATOR, /* a `list` from a filter: always true, and without a length */
    KIND_DICT,
    KIND_NAMESPACE, /* a `dict` that may change */
    KIND_LOOP,
    KIND_MACRO,
    KIND_FUNCTION, /* `string` is its name */
};

struct value {
    enum kind kind;
    bool is_markup; /* a string that went through `safe` */
    union {
        struct string string;
        struct list list;
        int64_t integer;
        double real;
        struct dict *dict;
        struct loop *loop;
        struct {
            const struct node *definition;
            struct scope *scope;
        } macro;
    };
};

struct entry {
    struct value key, value;
};

struct dict {
    struct entry *entries; /* in the order of insertion */
    uint32_t *slots;       /* a hash table of 2 * capacity: an entry's index plus 1, or 0 */
    uint32_t count, capacity;
};

#define UNDEFINED ((struct value){.kind = KIND_UNDEFINED})
#define NONE ((struct value){.kind = KIND_NONE})
#define BOOLEAN(truth) ((struct value){.kind = KIND_BOOLEAN, .integer = (bool)(truth)})
#define INTEGER(number) ((struct value){.kind = KIND_INTEGER, .integer = (number)})
#define FLOAT(number) ((struct value){.kind = KIND_FLOAT, .real = (number)})
#define STRING(text) ((struct value){.kind = KIND_STRING, .string = (text)})
#define SEQUENCE(which, items) ((struct value){.kind = (which), .list = (items)})
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* render.c */
_Noreturn __attribute__((format(printf, 3, 4))) void render_fail(struct render *r, enum status status,
                                                                 const char *format, ...);
void *render_allocate(struct render *r, size_t n_bytes); /* zeroed */
void render_spend(struct render *r, size_t n_steps);
void render_descend(struct render *r); /* spends a step; the caller undoes it with r->depth-- */

/* variables.c */
void variables_read(struct render *r, struct dict *variables, const struct template_input *input);

/* strings.c. Offsets are in bytes. */
enum side { SIDE_LEFT = 1, SIDE_RIGHT = 2, SIDE_BOTH = 3 };
struct character {
    uint32_t code, length;
};
#define STRING_PRINT(text) (int)((text).length < 96 ? (text).length : 96), string_bytes(text)
const char *string_bytes(struct string s);
const bool *string_marks(struct string s);
struct string string_from(struct render *r, const char *bytes, size_t length, bool is_data);
struct string string_own(struct render *r, const char *text); /* as if the template had spelled it */
struct string string_slice(struct string s, size_t start, size_t end);
void string_append(struct render *r, struct string *s, struct string tail);
void string_put(struct render *r, struct string *s, const char *bytes, size_t length, bool is_data);
bool string_is(struct string s, const char *text);
bool string_is_among(struct string s, const char *words); /* separated by spaces */
int string_compare(struct render *r, struct string a, struct string b);
ptrdiff_t string_find(struct render *r, struct string s, struct string part, size_t from); /* or -1 */
struct character string_character(struct string s, size_t at);
size_t string_skip(struct render *r, struct string s, size_t at, size_t n_characters);
size_t string_count(struct render *r, struct string s); /* of characters */
struct string string_strip(struct render *r, struct string s, const struct string *set, enum side sides);
struct list string_split(struct render *r, struct string s, const struct string *separator, int64_t most);
struct list string_lines(struct render *r, struct string s); /* those that are ended, without their ends */

/* unicode.c */
enum letter_case { CASE_LOWER, CASE_UPPER, CASE_CAPITALIZE, CASE_TITLE };
bool unicode_is_space(uint32_t code);
bool unicode_ends_line(uint32_t code);
bool unicode_is_printable(struct render *r, struct string character);
struct string unicode_change_case(struct render *r, struct string s, enum letter_case wanted);

/* values.c */
struct value list_at(struct list list, size_t index);
void list_push(struct render *r, struct list *list, struct value item);
struct list list_sort(struct render *r, struct list items, struct list keys, bool reverse); /* stable */
struct value *dict_find(struct render *r, const struct dict *dict, struct value key);       /* or NULL */
void dict_set(struct render *r, struct dict *dict, struct value key, struct value value);
struct list dict_pairs(struct render *r, const struct dict *dict);
_Noreturn void value_refuse(struct render *r, struct value v, const char *wanted);
bool value_is_number(struct value v);
bool value_is_true(struct value v);
int64_t value_integer(struct render *r, struct value v);
double value_real(struct render *r, struct value v);
struct string value_string(struct render *r, struct value v);
struct list value_items(struct render *r, struct value v); /* what a loop over it sees */
size_t value_length(struct render *r, struct value v);
bool value_equals(struct render *r, struct value a, struct value b);
int value_order(struct render *r, struct value a, struct value b);

/* operators.c */
enum operation {
    OP_EQUAL,
    OP_UNEQUAL,
    OP_LESS,
    OP_AT_MOST,
    OP_GREATER,
    OP_AT_LEAST,
    OP_IN,
    OP_NOT_IN,
    OP_ADD,
    OP_SUBTRACT,
    OP_JOIN,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_MODULO,
};
struct value value_operate(struct render *r, enum operation operation, struct value a, struct value b);
struct value value_attribute(struct render *r, struct value v, struct string name);
struct value value_item(struct render *r, struct value v, struct value key);
struct value value_slice(struct render *r, struct value v, struct list bounds); /* start, stop and step */

/* print.c */
struct json_style {
    struct string comma, colon, indent;
    bool has_lines, is_ascii, sorts_keys;
};
struct string print_text(struct render *r, struct value v); /* Python's str() */
struct string print_json(struct render *r, struct value v, const struct json_style *style);

/* builtins.c, filters.c and format.c */
struct call {
    struct string name;
    struct value subject; /* of a method, filter or test */
    struct list positional;
    struct dict named;
    size_t n_taken; /* an argument that is left over is one that we lack */
};
struct value call_argument(struct render *r, struct call *call, size_t index, const char *name,
                           struct value fallback);
struct value call_finish(struct render *r, const struct call *call, struct value result);
locale_t english_locale(struct render *r); /* the caller frees it before anything else can fail */
struct value call_function(struct render *r, struct call *call);
struct value call_method(struct render *r, struct call *call);
struct value call_test(struct render *r, struct call *call);
struct value call_filter(struct render *r, struct call *call);
struct value call_format(struct render *r, struct call *call);
