/* The packer by itself, with no device. */
#include "sched/pack.h"
#include "tests/support/harness.h"

CASE(ON_HOST, rows_go_to_the_next_bucket)
{
    static const int32_t buckets[] = {1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1000};
    const struct capacity capacity = {.max_running = 1, .max_rows = 1000, .max_logit_rows = 128};
    const int32_t *bucket = buckets;
    for (int32_t n_rows = 1; n_rows <= capacity.max_rows; n_rows++) {
        bucket += n_rows > *bucket;
        struct step_shape shape = shape_for((struct step_counts){.n_rows = n_rows}, NULL, &capacity);
        assert_int_equal(shape.max_rows, *bucket);
        assert_int_equal(shape.max_outputs, 0);
    }
}

CASE(ON_HOST, outputs_go_to_a_bucket_that_leaves_no_piece_empty)
{
    static const int32_t bounds[] = {1,   2,   4,   8,   16,  32,  48,  64,  96,
                                     100, 128, 192, 200, 256, 300, 384, 400, 450};
    const struct capacity capacity = {.max_running = 1, .max_rows = 450, .max_logit_rows = 100};
    const int32_t *bound = bounds;
    for (int32_t n = 1; n <= capacity.max_rows; n++) {
        bound += n > *bound;
        struct step_shape shape =
            shape_for((struct step_counts){.n_rows = n, .n_outputs = n}, NULL, &capacity);
        assert_int_equal(shape.max_outputs, *bound);
        assert_int_equal(count_pieces(shape), (n + 99) / 100);
    }
}

static int32_t tokens[1 << 15];

struct crowd {
    struct sequence sequences[8];
    struct sequence_list running;
    struct capacity capacity;
    struct share shares[8];
    int32_t n_sequences;
    uint64_t n_steps;
};

static struct crowd *crowd_for(int32_t max_rows)
{
    struct crowd *crowd = temporary(sizeof *crowd);
    TAILQ_INIT(&crowd->running);
    crowd->capacity = (struct capacity){.max_running = 8, .max_rows = max_rows, .max_logit_rows = 8};
    return crowd;
}

/* A position past the prompt makes it a decode whose token is known. */
static struct sequence *join(struct crowd *crowd, int32_t n_prompt, int32_t position, int32_t max_tokens)
{
    struct sequence *sequence = &crowd->sequences[crowd->n_sequences];
    *sequence = (struct sequence){tokens,
                                  n_prompt,
                                  max_tokens,
                                  .first_output = n_prompt - 1,
                                  .n_sampled = max(0, position - n_prompt + 1),
                                  .arrival = crowd->n_sequences + 1,
                                  .slot = crowd->n_sequences,
                                  .position = position,
                                  .n_pages = 1000};
    crowd->n_sequences++;
    TAILQ_INSERT_TAIL(&crowd->running, sequence, link);
    return sequence;
}

static struct step pack(struct crowd *crowd, bool run_ahead, struct row_cost cost)
{
    struct packing packing = {run_ahead, 1, rows_for_step(&crowd->running, &crowd->capacity, cost)};
    struct step_counts counts = choose_shares(crowd->shares, &crowd->running, &crowd->capacity, packing);
    struct step_shape shape = shape_for(counts, crowd->shares, &crowd->capacity);
    struct step step = step_at(temporary(step_bytes(shape)), shape);
    write_step(step, counts, crowd->shares);
    crowd->n_steps++;
    for (int32_t span = 0; span < counts.n_spans; span++)
        crowd->shares[span].sequence->busy_until = crowd->n_steps;
    return step;
}

static int32_t rows_of_slot(struct step step, int32_t slot)
{
    for (int32_t span = 0; span < step.counts->n_spans; span++)
        if (step.spans[span].slot == slot)
            return step.spans[span].n_rows;
    return 0;
}

CASE(ON_HOST, decodes_come_first_and_run_ahead_only_if_they_may)
{
    for (int run_ahead = 0; run_ahead <= 1; run_ahead++) {
        struct crowd *crowd = crowd_for(32);
        join(crowd, 100, 0, 5)->first_output = 0;
        join(crowd, 3, 3, 5)->n_sampled = 0; /* its token has not been read */
        join(crowd, 100, 99, 0);
        struct step step = pack(crowd, run_ahead, (struct row_cost){0});
        assert_memory_equal(step.counts, &((struct step_counts){32, 2 + run_ahead, 31, 1 + run_ahead}),
                            sizeof(struct step_counts));
        assert_int_equal(step.spans[step.counts->n_decodes].slot, 0);
        assert_int_equal(step.rows[0].token, run_ahead ? TOKEN_LAST_SAMPLED : 0);
        assert_int_equal(step.outputs[0].target, run_ahead ? TARGET_SAMPLE : 0);
    }
}

CASE(ON_HOST, short_prompts_pass_long_ones_and_the_oldest_keeps_half)
{
    struct crowd *crowd = crowd_for(512);
    static const int32_t lengths[] = {30000, 9000, 3000, 32}, shares[] = {256, 0, 224, 32};
    for (size_t i = 0; i < COUNT(lengths); i++)
        join(crowd, lengths[i], 0, 1);
    struct step step = pack(crowd, true, (struct row_cost){0});
    for (int32_t i = 0; i < crowd->n_sequences; i++)
        assert_int_equal(rows_of_slot(step, i), shares[i]);
}

CASE(ON_HOST, sequences_take_turns_when_a_step_is_too_small_for_all)
{
    struct crowd *crowd = crowd_for(4);
    for (int32_t i = 0; i < 8; i++)
        join(crowd, 50, i < 6 ? 50 : 0, 100);
    for (int i = 0; i < 20; i++)
        pack(crowd, true, (struct row_cost){0});
    for (int32_t i = 0; i < 8; i++)
        assert_int_equal(crowd->sequences[i].position, (i < 6 ? 50 : 0) + 10);
}

CASE(ON_HOST, steps_are_short_while_a_reply_is_written_and_shorter_at_depth)
{
    const struct row_cost cost = {1.0 / 1100, 1.0 / 1100 / 16384};
    static const struct {
        int32_t depth, other_position, other_max_tokens, n_rows;
    } cases[] = {
        {0, 0, 0, 2048}, {0, 0, 9, 1024}, {0, 32, 9, 1024}, {16384, 32, 9, 512}, {30000, 32, 9, 384}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct crowd *crowd = crowd_for(2048);
        join(crowd, 32768, cases[i].depth, 1);
        join(crowd, 32, cases[i].other_position, cases[i].other_max_tokens);
        assert_int_equal(pack(crowd, true, cost).counts->n_rows, cases[i].n_rows);
    }
}

CASE(ON_HOST, a_resumed_sequence_samples_only_after_its_latest_token_and_stays_within_its_pages)
{
    struct crowd *crowd = crowd_for(512);
    struct sequence *sequence = join(crowd, 100, 127, 99);
    sequence->position = 0;
    sequence->n_pages = 2;
    struct step step = pack(crowd, true, (struct row_cost){0});
    assert_memory_equal(step.counts, &((struct step_counts){128, 1, 1, 0}), sizeof(struct step_counts));
    assert_int_equal(step.outputs[0].row, 127);
    assert_int_equal(pack(crowd, true, (struct row_cost){0}).counts->n_rows, 0);
}
