#include "sched/admission.h"

#include <stdlib.h>
#include <string.h>

enum status places_open(struct places *places, const struct capacity *capacity, int32_t *page_table,
                        struct error *err)
{
    *places = (struct places){.capacity = *capacity, .page_table = page_table};
    places->n_holders = calloc(capacity->n_pages, sizeof(int32_t));
    places->free_pages = calloc(capacity->n_pages, sizeof(int32_t));
    places->free_slots = calloc(capacity->n_slots, sizeof(int32_t));
    if (!places->n_holders || !places->free_pages || !places->free_slots)
        return fail(err, ERR_MEMORY, "out of memory for a list of %d pages", capacity->n_pages);
    for (int32_t page = capacity->n_pages - 1; page >= 0; page--)
        places->free_pages[places->n_free_pages++] = page;
    for (int32_t slot = capacity->n_slots - 1; slot >= 0; slot--)
        places->free_slots[places->n_free_slots++] = slot;
    return STATUS_OK;
}

void places_close(struct places *places)
{
    free(places->n_holders);
    free(places->free_pages);
    free(places->free_slots);
}

static int32_t *pages_of(const struct places *places, const struct sequence *sequence)
{
    return places->page_table + (size_t)sequence->slot * places->capacity.pages_per_slot;
}

/* Recurrent state cannot be cut short, so a prefix is used whole, and only if no output lies within it. */
static const struct sequence *find_prefix(const struct sequence *sequence, const struct sequence_list *kept)
{
    const struct sequence *best = NULL;
    for (const struct sequence *other = TAILQ_FIRST(kept); other; other = TAILQ_NEXT(other, link))
        if (other->n_prompt <= sequence->first_output && (!best || other->n_prompt > best->n_prompt) &&
            memcmp(other->prompt, sequence->prompt, other->n_prompt * sizeof *other->prompt) == 0)
            best = other;
    return best;
}

bool admit(struct places *places, struct admission *admission, struct sequence *sequence,
           const struct sequence_list *kept, bool last_chance)
{
    if (!places->n_free_slots)
        return false;
    const struct sequence *prefix = find_prefix(sequence, kept);
    int32_t n_cached = prefix ? prefix->n_prompt : 0, n_shared = n_cached / PAGE_TOKENS;
    int64_t room = (int64_t)(n_shared + places->n_free_pages) * PAGE_TOKENS;
    if (sequence_rows(sequence) > room) {
        if (!last_chance || sequence->n_prompt > room)
            return false;
        sequence->max_tokens = (int32_t)room - sequence->n_prompt + 1;
    }

    sequence->slot = places->free_slots[--places->n_free_slots];
    sequence->n_pages = pages_for(sequence_rows(sequence));
    sequence->position = sequence->n_cached = n_cached;
    int32_t *pages = pages_of(places, sequence);
    for (int32_t i = 0; i < sequence->n_pages; i++) {
        pages[i] = i < n_shared ? pages_of(places, prefix)[i] : places->free_pages[--places->n_free_pages];
        places->n_holders[pages[i]]++;
    }

    *admission = (struct admission){sequence->slot, sequence->n_pages, -1, -1, -1};
    if (prefix) {
        sequence->parity = prefix->parity;
        admission->from_slot = prefix->slot;
        if (n_cached % PAGE_TOKENS) {
            admission->from_page = pages_of(places, prefix)[n_shared];
            admission->to_page = pages[n_shared];
        }
    }
    return true;
}

void vacate(struct places *places, struct sequence *sequence)
{
    const int32_t *pages = pages_of(places, sequence);
    for (int32_t i = sequence->n_pages - 1; i >= 0; i--)
        if (--places->n_holders[pages[i]] == 0)
            places->free_pages[places->n_free_pages++] = pages[i];
    places->free_slots[places->n_free_slots++] = sequence->slot;
}
