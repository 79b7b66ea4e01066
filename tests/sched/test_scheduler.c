/* Seeded traffic through the scheduler alone, with its books checked after every step. */
#include "sched/scheduler_internal.h"
#include "tests/sched/idle_stages.h"
#include "tests/support/harness.h"

#include <stdlib.h>

enum { N_SEQUENCES = 10, MOST_PAGES = 6, MOST_SLOTS = 12 };

static int32_t below(unsigned short *seed, int32_t end)
{
    return (int32_t)(erand48(seed) * end);
}

static void expect_no_page_lost(const struct slots *slots)
{
    struct page_use uses[MOST_PAGES] = {0};
    int32_t n_spare_slots = 0, n_spare_pages = 0, n_free_pages = 0;
    for (int32_t slot = 0; slot < slots->capacity.n_slots; slot++) {
        n_spare_slots += !slots->at[slot].n_holds;
        for (int32_t i = 0; i < slots->at[slot].n_pages; i++) {
            uses[pages_of(slots, slot)[i]].n_slots++;
            uses[pages_of(slots, slot)[i]].n_held_slots += slots->at[slot].n_holds > 0;
        }
    }
    assert_memory_equal(uses, slots->page_uses, slots->capacity.n_pages * sizeof *uses);
    for (int32_t page = 0; page < slots->capacity.n_pages; page++) {
        n_spare_pages += !uses[page].n_held_slots;
        n_free_pages += !uses[page].n_slots;
    }
    assert_int_equal(slots->n_spare_slots, n_spare_slots);
    assert_int_equal(slots->n_spare_pages, n_spare_pages);
    assert_int_equal(slots->n_free_pages, n_free_pages);
    for (int32_t i = 0; i < n_free_pages; i++)
        assert_int_equal(uses[slots->free_pages[i]].n_slots++, 0);
}

/* Only a prefix that ends before the rows still to be written may share their page. */
static void expect_one_writer(const struct cache_manager *manager)
{
    const struct slots *slots = &manager->slots;
    bool is_running[MOST_SLOTS] = {0};
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &manager->running, link)
    {
        assert_false(is_running[sequence->slot]);
        is_running[sequence->slot] = true;
    }
    TAILQ_FOREACH(sequence, &manager->running, link)
    {
        assert_true(pages_for(sequence->position) <= slots->at[sequence->slot].n_pages);
        for (int32_t i = sequence->n_computed / PAGE_TOKENS; i < sequence->n_pages; i++)
            for (int32_t slot = 0; slot < slots->capacity.n_slots; slot++)
                for (int32_t j = 0; slot != sequence->slot && j < slots->at[slot].n_pages; j++)
                    if (pages_of(slots, slot)[j] == pages_of(slots, sequence->slot)[i])
                        assert_true(!is_running[slot] && slots->at[slot].n_tokens <= sequence->n_computed);
    }
}

/* Prompts of one family share their start. */
static void add_sequence(struct scheduler *scheduler, struct sequence *sequence, int32_t n_context,
                         unsigned short *seed)
{
    int32_t n_prompt = 1 + below(seed, below(seed, 4) ? n_context / 3 : n_context - 1);
    int32_t family = below(seed, 3), n_common = below(seed, 2 * n_prompt), own = below(seed, 1000);
    int32_t *tokens = malloc(n_prompt * sizeof *tokens);
    assert_non_null(tokens);
    for (int32_t i = 0; i < n_prompt; i++)
        tokens[i] = i < n_common ? family : own;
    int32_t room = n_context - n_prompt;
    *sequence = (struct sequence){tokens, n_prompt, below(seed, 3) ? 1 + below(seed, room) : room,
                                  .first_output = below(seed, 4) ? n_prompt - 1 : 0,
                                  .turns = {below(seed, n_prompt)}};
    scheduler_add(scheduler, sequence);
}

static uint64_t run_traffic(unsigned short *seed)
{
    int32_t n_pages = 2 + below(seed, MOST_PAGES - 1), n_running = 1 + below(seed, 6), kind = below(seed, 3);
    struct capacity capacity = {.n_slots = n_running + below(seed, MOST_SLOTS - 5),
                                .n_pages = n_pages,
                                .pages_per_slot = n_pages,
                                .max_rows = 2 + below(seed, 100),
                                .max_logit_rows = 2,
                                .max_running = n_running,
                                .is_recurrent = kind == 1,
                                .window = kind == 2 ? 40 : 0,
                                .ring_pages = kind == 2 ? 2 : 0};
    struct idle_stages idle;
    struct error err;
    assert_int_equal(idle_stages_open(&idle, below(seed, 8) ? 1 : 3, capacity, &err), STATUS_OK);
    struct scheduler *scheduler = idle.scheduler;
    struct sequence *sequences = temporary(N_SEQUENCES * sizeof *sequences);
    int32_t n_added = 0, n_done = 0, next_position[N_SEQUENCES] = {0};
    for (struct sched_event event = {.kind = EVENT_IDLE}; n_done < N_SEQUENCES;) {
        if (event.kind == EVENT_IDLE)
            assert_int_equal(n_done, n_added);
        if (n_added < N_SEQUENCES && (event.kind == EVENT_IDLE || !below(seed, 30))) {
            add_sequence(scheduler, &sequences[n_added], n_pages * PAGE_TOKENS, seed);
            next_position[n_added] = sequences[n_added].first_output + 1;
            n_added++;
        }
        if (!below(seed, 700))
            scheduler_end(scheduler, &sequences[below(seed, n_added)], below(seed, 2) * ERR_CANCELLED);
        assert_int_equal(scheduler_next(scheduler, &event, &err), STATUS_OK);
        assert_true(scheduler->n_launched < 100000);
        if (event.kind == EVENT_STEP) {
            expect_no_page_lost(&scheduler->manager.slots);
            expect_one_writer(&scheduler->manager);
        } else if (event.kind == EVENT_SCORE || event.kind == EVENT_TOKEN) {
            assert_int_equal(event.position, next_position[event.sequence - sequences]++);
        } else if (event.kind == EVENT_DONE) {
            assert_true(event.sequence->ended || event.sequence->n_sampled == event.sequence->max_tokens);
            assert_int_not_equal(event.sequence->failure, ERR_LIMIT);
            free(event.sequence->tokens);
            n_done++;
        }
    }
    assert_int_equal(scheduler->manager.slots.n_spare_slots, capacity.n_slots);
    assert_int_equal(scheduler->manager.slots.n_spare_pages, capacity.n_pages);
    uint64_t n_preemptions = scheduler->counts.preemptions;
    idle_stages_close(&idle);
    return n_preemptions;
}

CASE(ON_HOST, every_sequence_ends_and_no_page_or_slot_is_lost_or_has_two_writers)
{
    uint64_t n_preemptions = 0;
    for (int number = 0; number < (SANITIZED ? 16 : 40); number++)
        n_preemptions += run_traffic((unsigned short[3]){number, 7 * number, 11});
    assert_true(n_preemptions > 10);
}
