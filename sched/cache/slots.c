#include "sched/cache/slots.h"

#include <stdlib.h>
#include <string.h>

enum status slots_open(struct slots *slots, const struct capacity *capacity, int32_t *page_table,
                       struct error *err)
{
    size_t n_rows = (size_t)capacity->n_pages * PAGE_TOKENS;
    *slots = (struct slots){.capacity = *capacity,
                            .at = calloc(capacity->n_slots, sizeof *slots->at),
                            .page_table = page_table,
                            .page_uses = calloc(capacity->n_pages, sizeof *slots->page_uses),
                            .free_pages = calloc(capacity->n_pages, sizeof *slots->free_pages),
                            .n_spare_slots = capacity->n_slots,
                            .clock = 1,
                            .trimmed = NO_SLOT,
                            .n_spare_pages = capacity->n_pages,
                            .tokens = calloc(n_rows, sizeof *slots->tokens),
                            .scores = calloc(n_rows, sizeof *slots->scores),
                            .top_logprobs = calloc(n_rows, sizeof *slots->top_logprobs)};
    if (!slots->at || !slots->page_uses || !slots->free_pages || !slots->tokens || !slots->scores ||
        !slots->top_logprobs)
        return fail(err, ERR_MEMORY, "out of memory for the records of %d pages", capacity->n_pages);
    for (int32_t page = capacity->n_pages - 1; page >= 0; page--)
        slots->free_pages[slots->n_free_pages++] = page;
    return STATUS_OK;
}

void slots_close(struct slots *slots)
{
    free(slots->at);
    free(slots->page_uses);
    free(slots->free_pages);
    free(slots->tokens);
    free(slots->scores);
    free(slots->top_logprobs);
}

static void count_uses(struct slots *slots, int32_t page, int32_t more_slots, int32_t more_held_slots)
{
    struct page_use *use = &slots->page_uses[page];
    slots->n_spare_pages -= !use->n_held_slots;
    use->n_held_slots += more_held_slots;
    slots->n_spare_pages += !use->n_held_slots;
    use->n_slots += more_slots;
    if (!use->n_slots)
        slots->free_pages[slots->n_free_pages++] = page;
}

static void count_held(struct slots *slots, int32_t slot, int32_t change)
{
    slots->n_spare_slots -= change;
    for (int32_t i = 0; i < slots->at[slot].n_pages; i++)
        count_uses(slots, pages_of(slots, slot)[i], 0, change);
}

void slot_shrink(struct slots *slots, int32_t slot, int32_t n_pages)
{
    struct slot *entry = &slots->at[slot];
    while (entry->n_pages > n_pages)
        count_uses(slots, pages_of(slots, slot)[--entry->n_pages], -1, -(entry->n_holds > 0));
}

static void empty(struct slots *slots, int32_t slot)
{
    slot_shrink(slots, slot, 0);
    slots->at[slot] = (struct slot){0};
}

/* Slots share pages from their starts, so a prefix has a page to give up only if its last is not held. */
static bool has_spare_page(const struct slots *slots, int32_t slot)
{
    int32_t n_pages = slots->at[slot].n_pages;
    return n_pages && !slots->page_uses[pages_of(slots, slot)[n_pages - 1]].n_held_slots;
}

/* Returns the spare slot of least worth. A free slot has a worth of 0, so it goes before any prefix. */
static int32_t choose_victim(const struct slots *slots, bool must_have_page)
{
    int32_t victim = NO_SLOT;
    for (int32_t slot = 0; slot < slots->capacity.n_slots; slot++) {
        const struct slot *entry = &slots->at[slot];
        if (!entry->n_holds && (victim == NO_SLOT || entry->worth < slots->at[victim].worth) &&
            (!must_have_page || has_spare_page(slots, slot)))
            victim = slot;
    }
    return victim;
}

/* Takes the last page from a prefix, which still serves without it unless it cannot be cut so short. */
static void trim_a_prefix(struct slots *slots)
{
    if (slots->trimmed == NO_SLOT || !has_spare_page(slots, slots->trimmed))
        slots->trimmed = choose_victim(slots, true);
    struct slot *entry = &slots->at[slots->trimmed];
    slot_shrink(slots, slots->trimmed, entry->n_pages - 1);
    entry->n_tokens = entry->n_pages * PAGE_TOKENS;
    if (entry->n_tokens < max(1, entry->min_tokens))
        empty(slots, slots->trimmed);
}

int32_t slot_take(struct slots *slots)
{
    int32_t slot = choose_victim(slots, false);
    empty(slots, slot);
    slot_hold(slots, slot);
    return slot;
}

void slot_hold(struct slots *slots, int32_t slot)
{
    if (slots->at[slot].n_holds++ == 0)
        count_held(slots, slot, 1);
}

void slot_release(struct slots *slots, int32_t slot)
{
    if (--slots->at[slot].n_holds)
        return;
    count_held(slots, slot, -1);
    slots->trimmed = NO_SLOT;
    if (!slots->at[slot].n_tokens)
        empty(slots, slot);
}

void slot_touch(struct slots *slots, int32_t slot, bool is_wanted)
{
    uint64_t worth = slots->clock + (is_wanted ? 2 * (uint64_t)slots->capacity.n_slots : 0);
    if (slots->at[slot].worth < worth)
        slots->at[slot].worth = worth;
    slots->trimmed = NO_SLOT;
}

static void append_page(struct slots *slots, int32_t slot, int32_t page)
{
    pages_of(slots, slot)[slots->at[slot].n_pages++] = page;
    count_uses(slots, page, 1, 1);
}

void slot_share(struct slots *slots, int32_t slot, int32_t from_slot, int32_t n_pages)
{
    for (int32_t i = 0; i < n_pages; i++)
        append_page(slots, slot, pages_of(slots, from_slot)[i]);
}

void slot_grow(struct slots *slots, int32_t slot, int32_t n_pages)
{
    while (slots->n_free_pages < n_pages - slots->at[slot].n_pages)
        trim_a_prefix(slots);
    while (slots->at[slot].n_pages < n_pages)
        append_page(slots, slot, slots->free_pages[--slots->n_free_pages]);
}

void note_tokens(struct slots *slots, int32_t slot, int32_t position, const int32_t *tokens, int32_t n_tokens)
{
    for (int32_t i = 0; i < n_tokens; i++) {
        size_t row = row_index(slots, slot, position + i);
        slots->tokens[row] = tokens[i];
        slots->scores[row].n_top_logprobs = -1;
    }
}

void note_score(struct slots *slots, size_t row, struct row_score score,
                const struct step_result *top_logprobs)
{
    slots->scores[row] = score;
    if (score.n_top_logprobs > 0)
        memcpy(slots->top_logprobs[row], top_logprobs, score.n_top_logprobs * sizeof *top_logprobs);
}
