/* The packer by itself, with no device. */
#include "sched/pack.h"
#include "tests/support/harness.h"

CASE(ON_HOST, rows_go_to_the_next_bucket)
{
    static const int32_t buckets[] = {1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1000};
    const struct capacity capacity = {.max_running = 1, .max_rows = 1000, .max_outputs = 128};
    const int32_t *bucket = buckets;
    for (int32_t n_rows = 1; n_rows <= capacity.max_rows; n_rows++) {
        bucket += n_rows > *bucket;
        struct step_shape shape = shape_for((struct step_counts){.n_rows = n_rows}, NULL, &capacity);
        assert_int_equal(shape.max_rows, *bucket);
        assert_int_equal(shape.max_outputs, 0);
    }
}

CASE(ON_HOST, decodes_come_first_and_prompts_fill_the_rest)
{
    static const int32_t prompt[100];
    struct sequence sequences[] = {
        {prompt, .n_prompt = 100, .max_tokens = 5, .first_output = 0, .slot = 0},
        {prompt, .n_prompt = 9, .max_tokens = 5, .first_output = 8, .slot = 1, .position = 4},
        {prompt, .n_prompt = 3, .max_tokens = 5, .first_output = 2, .slot = 2, .position = 3},
        {prompt, .n_prompt = 100, .max_tokens = 0, .first_output = 99, .slot = 3, .position = 99},
        {prompt, .n_prompt = 100, .max_tokens = 5, .first_output = 99, .slot = 4},
    };
    struct sequence_list running = TAILQ_HEAD_INITIALIZER(running);
    for (size_t i = 0; i < COUNT(sequences); i++)
        TAILQ_INSERT_TAIL(&running, &sequences[i], link);
    const struct capacity capacity = {.max_running = 5, .max_rows = 32, .max_outputs = 8};
    struct share shares[COUNT(sequences)];

    /* Slot 2's token has not been read. */
    assert_int_equal(choose_shares(shares, &running, &capacity, (struct packing){false, 1}).n_decodes, 1);
    struct step_counts counts = choose_shares(shares, &running, &capacity, (struct packing){true, 1});
    assert_memory_equal(&counts, &((struct step_counts){32, 5, 8, 2}), sizeof counts);
    struct step_shape shape = shape_for(counts, shares, &capacity);
    struct step step = step_at(temporary(step_bytes(shape)), shape);
    write_step(step, counts, shares);

    /* The scores of slot 0 use up the outputs, so slot 1 stops short of its last row. */
    static const int32_t slots[] = {2, 3, 0, 1, 4}, lengths[] = {1, 1, 7, 4, 19};
    for (int32_t span = 0, row = 0; span < counts.n_spans; row += lengths[span++]) {
        assert_int_equal(step.spans[span].slot, slots[span]);
        assert_int_equal(step.spans[span].first_row, row);
        assert_int_equal(step.spans[span].n_rows, lengths[span]);
    }
    assert_int_equal(step.rows[0].token, TOKEN_LAST_SAMPLED);
    assert_int_equal(step.outputs[0].target, TARGET_SAMPLE);
    assert_int_equal(step.outputs[7].row, 8);
}
