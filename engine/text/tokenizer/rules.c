/* The file's merges: a ranked list of rules, each of which joins two tokens into a third. */
#include "engine/text/tokenizer/internal.h"

#include <stdlib.h>
#include <string.h>

/* The slot that holds the pair's rule, or the empty one where it belongs. */
static struct merge_rule *find_rule(const struct tokenizer *t, int32_t left, int32_t right)
{
    uint64_t pair = (uint64_t)(uint32_t)left * MAX_TOKENS + (uint32_t)right;
    for (uint64_t hash = pair * 0x9e3779b97f4a7c15 >> 32;; hash++) {
        struct merge_rule *rule = &t->rule_slots[hash & (t->n_rule_slots - 1)];
        if (!rule->rank || (rule->left == left && rule->right == right))
            return rule;
    }
}

/* Reads "left right". False unless both, and the two together, are tokens. */
static bool parse_rule(struct merge_rule *rule, const struct tokenizer *t, struct gguf_string entry)
{
    char joined[MAX_SPELLING_BYTES];
    const char *space = memchr(entry.bytes, ' ', entry.length);
    if (!space || entry.length - 1 > sizeof joined)
        return false;
    struct gguf_string left = {entry.bytes, (size_t)(space - entry.bytes)};
    struct gguf_string right = {space + 1, entry.length - left.length - 1};
    memcpy(joined, left.bytes, left.length);
    memcpy(joined + left.length, right.bytes, right.length);
    rule->left = vocabulary_find(t, left);
    rule->right = vocabulary_find(t, right);
    rule->joined = vocabulary_find(t, (struct gguf_string){joined, entry.length - 1});
    return rule->left != NO_TOKEN && rule->right != NO_TOKEN && rule->joined != NO_TOKEN;
}

enum status rules_load(struct tokenizer *t, const struct gguf *file, struct error *err)
{
    const struct gguf_value *merges;
    if (find_array(&merges, file, TOKENIZER_KEY("merges"), err))
        return err->status;
    if (merges->kind != GGUF_STRING)
        return fail(err, ERR_FORMAT, TOKENIZER_KEY("merges") " holds no strings");
    if (merges->count > MAX_MERGES)
        return fail(err, ERR_LIMIT, TOKENIZER_KEY("merges") " has %zu entries, over the limit of %d",
                    merges->count, MAX_MERGES);
    t->n_rule_slots = hash_table_slots(merges->count);
    t->rule_slots = calloc(t->n_rule_slots, sizeof *t->rule_slots);
    if (!t->rule_slots)
        return fail(err, ERR_MEMORY, "out of memory for %zu merges", merges->count);

    const uint8_t *cursor = merges->data;
    for (size_t i = 0; i < merges->count; i++) {
        struct gguf_string entry = gguf_next_string(&cursor);
        struct merge_rule rule = {.rank = (int32_t)i + 1};
        if (!parse_rule(&rule, t, entry))
            return fail(
                err, ERR_FORMAT,
                TOKENIZER_KEY("merges") ": entry %zu, \"%.*s\", does not join two tokens into a third", i,
                GGUF_PRINT(entry));
        struct merge_rule *slot = find_rule(t, rule.left, rule.right);
        if (!slot->rank && t->tokens[rule.joined].type == TOKEN_NORMAL)
            *slot = rule;
    }
    return STATUS_OK;
}

struct join join_by_rule(const struct tokenizer *t, int32_t left, int32_t right, struct gguf_string joined)
{
    (void)joined;
    const struct merge_rule *rule = find_rule(t, left, right);
    return (struct join){rule->rank ? rule->joined : NO_TOKEN, (float)rule->rank};
}
