/* Trials of rope_store and attention. The cache's layout is private, so one writes it and the other reads it.
 */
#pragma once

#include "kernels/ops.h"
#include "tests/ops/compare.h"
#include "tests/ops/steps.h"

enum { MAX_KEY_SIZE = 576 };

enum attention_data {
    RANDOM,       /* scores with a deviation of 2 */
    CENSUS,       /* equal scores and one-hot values: the output counts the tokens that were seen */
    SINK,         /* the first key has the greatest score, so later rescales are by 1 */
    RISING,       /* every tile of keys has a greater score than the last */
    KEY_BIAS,     /* as Qwen2's keys have */
    LARGE_VALUES, /* near the greatest F16, and of one sign, so that any sum of them in F16 overflows */
};

struct attention_plan {
    struct attention_shape shape;
    int32_t n_pairs;
    bool halves, normed, has_sinks;
    bool normalises_values, values_are_keys; /* the keys as they are given, before their norm */
    bool stores_apart;                       /* one rope_store has only k and v, and another only q */
    float magnitude, temperature;
    int32_t temperature_period;
    int32_t window; /* with one, the pages form a ring, and what precedes a span's window is left as NaN */
    enum attention_data data;
    struct step_plan step; /* the positions before each span are stored first */
    int32_t first_page;
    bool general_shape; /* it allows decodes and chunks, whichever the step has */
    bool repeat;        /* run again with and without the unit-rescale skip, and expect the same bits */
    bool row_by_row;    /* run each row of a lone span in a step of its own too, and expect the same bits */
    struct sparsity sparsity;         /* with one, what no row of a span chooses is left as NaN */
    const struct index_plan *indexer; /* that chooses the blocks; without one, chance does */
};

/* The blocks that a step's rows see. */
struct choices {
    const int32_t *lists; /* on the device */
    bool *is_chosen;      /* [row][max_blocks], with the incomplete one */
    size_t max_blocks;
};

/* Both last until the trial ends. */
struct attended {
    const float *out;
    struct choices choices;
};

struct attended try_attention(const struct attention_plan *plan);

/* index_trial.c. The indexer's pages are plain, so its keys are checked first, and then its choice among
 * those. */
struct index_plan {
    struct attention_plan heads;
    int32_t period;         /* unless 0, keys repeat after so many positions */
    float jitter;           /* is how much they differ even so */
    bool follows_rejection; /* each span's positions hold the keys of wrong drafts */
    int32_t pages_per_slot; /* unless 0, the page table is so wide */
};

/* It is part of the current trial. */
struct choices check_indexer(const struct index_plan *plan, struct test_pages pages);
struct choices random_choices(const struct attention_plan *plan, struct test_pages pages);

/* attention_data.c. Keys and values are functions of their place, so that no depth needs host memory. */
struct attention_inputs {
    const struct attention_plan *plan;
    float *q; /* [row][head], with gates or tails */
    float *q_norm, *k_norm, *sinks;
    uint64_t *frequencies;
    float epsilon, scale;
    const float *table;
    uint64_t seed;
    struct choices choices;
};

struct attention_inputs random_attention_inputs(const struct attention_plan *plan);
void make_key(float *key, const struct attention_inputs *in, int slot, int position, int kv_head);
void make_value(float *value, const struct attention_inputs *in, int slot, int position, int kv_head);

static inline size_t query_floats(const struct attention_shape *shape)
{
    return (size_t)key_size(shape) * (shape->gated ? 2 : 1);
}

static inline bool is_in_strips(const struct attention_shape *shape)
{
    return key_size(shape) > MAX_WHOLE_HEAD;
}

/* The first position that the row at `position` sees. */
static inline int32_t first_seen(const struct attention_plan *plan, int32_t position)
{
    return plan->window && position >= plan->window ? position - plan->window + 1 : 0;
}

/* Whether any of some rows has chosen a position's block. Dense attention chooses them all. */
static inline bool is_chosen(const struct attention_inputs *in, int32_t first_row, int32_t n_rows,
                             int32_t position)
{
    bool found = !in->choices.is_chosen;
    for (int32_t r = first_row; !found && r < first_row + n_rows; r++)
        found = in->choices.is_chosen[r * in->choices.max_blocks + position / in->plan->sparsity.block_size];
    return found;
}

/* attention_trial.c. All but the rows and the step. */
struct rope_store_op make_store_op(const struct attention_inputs *in, struct test_pages pages,
                                   bool has_values);

/* attention_oracle.c. The key after its norm and rotation. */
void rotate_key(double *out, const float *key, int position, const struct attention_inputs *in);
/* These take host copies of q after rope_store, and of attention's output. */
void check_rotated_queries(const float *got, const struct attention_inputs *in, const struct step *step);
void check_attention_output(const float *got, const struct attention_inputs *in, const struct step *step);
