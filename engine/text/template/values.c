/* Lists and dicts, and what all values share: truth, equality, order and iteration. */
#include "engine/text/template/internal.h"

struct list_store {
    uint32_t used, capacity;
    struct value items[];
};

struct value list_at(struct list list, size_t index)
{
    return index < list.length ? list.store->items[list.start + index] : UNDEFINED;
}

void list_push(struct render *r, struct list *list, struct value item)
{
    render_spend(r, 1);
    struct list_store *store = list->store;
    if (!store || list->start + list->length != store->used || store->used == store->capacity) {
        size_t capacity = 2 * (size_t)list->length + 3;
        store = render_allocate(r, sizeof *store + capacity * sizeof item);
        store->capacity = capacity;
        for (; store->used < list->length; store->used++)
            store->items[store->used] = list_at(*list, store->used);
        *list = (struct list){store, 0, list->length};
    }
    store->items[store->used++] = item;
    list->length++;
}

/* Merges runs of indices. qsort is not stable, and would leak if a comparison failed. */
struct list list_sort(struct render *r, struct list items, struct list keys, bool reverse)
{
    size_t count = items.length;
    uint32_t *order = render_allocate(r, 2 * count * sizeof *order), *merged = order + count;
    for (size_t i = 0; i < count; i++)
        order[i] = i;
    for (size_t run = 1; run < count; run *= 2) {
        for (size_t start = 0; start < count; start += 2 * run) {
            size_t middle = start + run < count ? start + run : count;
            size_t end = middle + run < count ? middle + run : count;
            for (size_t to = start, a = start, b = middle; to < end; to++) {
                int sign = a < middle && b < end
                               ? value_order(r, list_at(keys, order[a]), list_at(keys, order[b]))
                               : 0;
                bool takes_second = a == middle || (reverse ? sign < 0 : sign > 0);
                merged[to] = order[takes_second ? b++ : a++];
            }
        }
        memcpy(order, merged, count * sizeof *order);
    }
    struct list sorted = {0};
    for (size_t i = 0; i < count; i++)
        list_push(r, &sorted, list_at(items, order[i]));
    return sorted;
}

/* The slot that holds the key, or the empty one where it belongs. Strings are hashed with FNV-1a. Other keys
 * are rare, and collide. */
static uint32_t *find_slot(struct render *r, const struct dict *dict, struct value key)
{
    uint32_t hash = 0x811c9dc5;
    if (key.kind == KIND_STRING) {
        render_spend(r, key.string.length / BYTES_PER_STEP);
        const char *bytes = string_bytes(key.string);
        for (size_t i = 0; i < key.string.length; i++)
            hash = (hash ^ (uint8_t)bytes[i]) * 0x01000193;
    }
    for (hash ^= hash >> 16;; hash++) {
        uint32_t *slot = &dict->slots[hash & (2 * dict->capacity - 1)];
        if (!*slot || value_equals(r, dict->entries[*slot - 1].key, key))
            return slot;
    }
}

struct value *dict_find(struct render *r, const struct dict *dict, struct value key)
{
    uint32_t place = dict->count ? *find_slot(r, dict, key) : 0;
    return place ? &dict->entries[place - 1].value : NULL;
}

void dict_set(struct render *r, struct dict *dict, struct value key, struct value value)
{
    if (dict->count == dict->capacity) {
        struct dict grown = {.capacity = dict->capacity ? 2 * dict->capacity : 4};
        grown.entries = render_allocate(r, grown.capacity * sizeof *grown.entries);
        grown.slots = render_allocate(r, 2 * sizeof *grown.slots * grown.capacity);
        for (size_t i = 0; i < dict->count; i++)
            dict_set(r, &grown, dict->entries[i].key, dict->entries[i].value);
        *dict = grown;
    }
    uint32_t *slot = find_slot(r, dict, key);
    if (!*slot) {
        dict->entries[dict->count].key = key;
        *slot = ++dict->count;
    }
    dict->entries[*slot - 1].value = value;
}

struct list dict_pairs(struct render *r, const struct dict *dict)
{
    struct list pairs = {0};
    for (size_t i = 0; i < dict->count; i++) {
        struct list pair = {0};
        list_push(r, &pair, dict->entries[i].key);
        list_push(r, &pair, dict->entries[i].value);
        list_push(r, &pairs, SEQUENCE(KIND_TUPLE, pair));
    }
    return pairs;
}

/* The usual cause is a conversation of a shape that the template does not expect. */
void value_refuse(struct render *r, struct value v, const char *wanted)
{
    static const char *const names[] = {"an undefined value",
                                        "none",
                                        "a boolean",
                                        "an integer",
                                        "a float",
                                        "a string",
                                        "a list",
                                        "a tuple",
                                        "a view",
                                        "a generator",
                                        "a dict",
                                        "a namespace",
                                        "a loop",
                                        "a macro",
                                        "a function"};
    _Static_assert(COUNT_OF(names) == KIND_FUNCTION + 1, "a name for each kind");
    if (v.kind == KIND_UNDEFINED && v.string.length)
        render_fail(r, ERR_ARGUMENT, "\"%.*s\" is undefined", STRING_PRINT(v.string));
    render_fail(r, ERR_ARGUMENT, "found %s, expected %s", names[v.kind], wanted);
}

bool value_is_number(struct value v)
{
    return v.kind >= KIND_BOOLEAN && v.kind <= KIND_FLOAT;
}

static bool value_has_list(struct value v)
{
    return v.kind >= KIND_LIST && v.kind <= KIND_GENERATOR;
}

bool value_is_true(struct value v)
{
    if (value_is_number(v))
        return v.kind == KIND_FLOAT ? v.real != 0 : v.integer != 0;
    if (value_has_list(v))
        return v.kind == KIND_GENERATOR || v.list.length;
    if (v.kind == KIND_STRING)
        return v.string.length;
    return v.kind == KIND_DICT ? v.dict->count > 0 : v.kind > KIND_NONE;
}

int64_t value_integer(struct render *r, struct value v)
{
    if (v.kind != KIND_INTEGER && v.kind != KIND_BOOLEAN)
        value_refuse(r, v, "an integer");
    return v.integer;
}

double value_real(struct render *r, struct value v)
{
    if (!value_is_number(v))
        value_refuse(r, v, "a number");
    return v.kind == KIND_FLOAT ? v.real : (double)v.integer;
}

struct string value_string(struct render *r, struct value v)
{
    if (v.kind != KIND_STRING)
        value_refuse(r, v, "a string");
    return v.string;
}

struct list value_items(struct render *r, struct value v)
{
    struct list items = {0};
    if (value_has_list(v))
        return v.list;
    if (v.kind == KIND_DICT) {
        for (size_t i = 0; i < v.dict->count; i++)
            list_push(r, &items, v.dict->entries[i].key);
    } else if (v.kind == KIND_STRING) {
        for (size_t at = 0, end; at < v.string.length; at = end) {
            end = string_skip(r, v.string, at, 1);
            list_push(r, &items, STRING(string_slice(v.string, at, end)));
        }
    } else if (v.kind != KIND_UNDEFINED) {
        value_refuse(r, v, "something to iterate over");
    }
    return items;
}

size_t value_length(struct render *r, struct value v)
{
    if (v.kind == KIND_STRING)
        return string_count(r, v.string);
    if (v.kind == KIND_GENERATOR)
        value_refuse(r, v, "something with a length");
    return v.kind == KIND_DICT ? v.dict->count : value_items(r, v).length;
}

static bool same_contents(struct render *r, struct value a, struct value b)
{
    bool same = value_length(r, a) == value_length(r, b);
    for (size_t i = 0; same && i < value_length(r, a); i++) {
        if (a.kind == KIND_DICT) {
            const struct value *other = dict_find(r, b.dict, a.dict->entries[i].key);
            same = other && value_equals(r, a.dict->entries[i].value, *other);
        } else {
            same = value_equals(r, list_at(a.list, i), list_at(b.list, i));
        }
    }
    return same;
}

bool value_equals(struct render *r, struct value a, struct value b)
{
    render_spend(r, 1);
    if (value_is_number(a) && value_is_number(b))
        return a.kind == KIND_FLOAT || b.kind == KIND_FLOAT ? value_real(r, a) == value_real(r, b)
                                                            : a.integer == b.integer;
    if (a.kind != b.kind || a.kind <= KIND_NONE)
        return a.kind == b.kind;
    if (a.kind == KIND_STRING)
        return a.string.length == b.string.length && string_compare(r, a.string, b.string) == 0;
    if (a.kind != KIND_LIST && a.kind != KIND_TUPLE && a.kind != KIND_DICT)
        render_fail(r, ERR_UNSUPPORTED, "comparing values that JSON lacks is not supported");
    render_descend(r);
    bool same = same_contents(r, a, b);
    r->depth--;
    return same;
}

int value_order(struct render *r, struct value a, struct value b)
{
    render_spend(r, 1);
    if (a.kind == KIND_STRING)
        return string_compare(r, a.string, value_string(r, b));
    if (a.kind == KIND_INTEGER && b.kind == KIND_INTEGER)
        return (a.integer > b.integer) - (a.integer < b.integer);
    if (value_has_list(a) && a.kind == b.kind)
        render_fail(r, ERR_UNSUPPORTED, "ordering lists is not supported");
    double x = value_real(r, a), y = value_real(r, b);
    return (x > y) - (x < y);
}
