/* What the planner makes of a context for many requests: its cards, its sequences and its prefixes. */
#include "engine/runtime/model.h"
#include "tests/support/edit.h"
#include "tests/support/session.h"

enum { RESERVE = 256 << 20, PREFERRED = 32768, N_PARALLEL = 32, N_USUAL = 8, MAX_SPARE = 32 };
static const uint64_t AMPLE = (uint64_t)64 << 30;

struct planned {
    voltaic_stage_info last;
    int n_stages;
    uint64_t card_bytes; /* of one card that would just hold all the stages */
};

static void take_stage(void *user, const voltaic_stage_info *stage)
{
    struct planned *planned = user;
    planned->last = *stage;
    planned->n_stages++;
    planned->card_bytes += stage->weight_bytes + stage->cache_bytes + stage->scratch_bytes;
}

static struct planned plan_with(const voltaic_model *model, voltaic_load_options load,
                                voltaic_context_options options)
{
    struct planned planned = {.card_bytes = RESERVE + DRIVER_BYTES};
    OK(voltaic_model_plan(model, &load, &options, take_stage, &planned, &error));
    return planned;
}

/* `second` may be 0. */
static struct planned plan_on(const voltaic_model *model, voltaic_context_options options, uint64_t first,
                              uint64_t second)
{
    voltaic_load_options load = load_options(NULL, (struct setup){0});
    load.assumed_cards = (uint64_t[]){first, second};
    load.n_assumed_cards = second ? 2 : 1;
    return plan_with(model, load, options);
}

static voltaic_context_options fixed(int32_t n_context, int32_t n_parallel, int32_t n_prefixes)
{
    return context_options((struct setup){.n_context = n_context,
                                          .chunk_rows = N_PARALLEL,
                                          .n_parallel = n_parallel,
                                          .n_prefixes = n_prefixes,
                                          .drafters = "none"});
}

static voltaic_context_options yielding(int32_t n_context)
{
    voltaic_context_options options = fixed(n_context, N_PARALLEL, 0);
    options.preferred_context = PREFERRED;
    options.min_parallel = 1;
    options.max_prefixes = MAX_SPARE;
    return options;
}

static uint64_t card_for(const voltaic_model *model, int32_t n_context, int32_t n_parallel,
                         int32_t n_prefixes)
{
    return plan_on(model, fixed(n_context, n_parallel, n_prefixes), AMPLE, 0).card_bytes;
}

static voltaic_model *hybrid_trained_for(int32_t n_context)
{
    struct edit *edit = edit_fixture("qwen35");
    set_integer(edit, "qwen35.context_length", n_context);
    return edited(edit);
}

static void expect_slots(struct planned planned, int32_t n_parallel, int32_t n_prefixes)
{
    assert_int_equal(planned.last.n_parallel, n_parallel);
    assert_int_equal(planned.last.n_prefixes, n_prefixes);
}

CASE(ON_HOST, sequences_and_prefixes_yield_to_the_context_unless_they_were_set)
{
    voltaic_model *model = hybrid_trained_for(1 << 20);
    uint64_t card = card_for(model, 64, N_PARALLEL, N_USUAL);
    assert_int_equal(plan_on(model, fixed(0, N_PARALLEL, 0), card, 0).last.n_context, 64);

    /* The context gets half of what it could, and the next step of slots would leave it less. */
    int32_t half = plan_on(model, fixed(0, 1, 1), card, 0).last.n_context / 2;
    voltaic_stage_info got = plan_on(model, yielding(0), card, 0).last;
    assert_in_range(half, 4096, PREFERRED);
    assert_true(got.n_context >= half);
    assert_true(card_for(model, half, got.n_parallel + 4, got.n_prefixes + 1) > card);

    expect_slots(plan_on(model, yielding(PREFERRED), card_for(model, PREFERRED, 12, 3), 0), 12, 3);
    expect_slots(plan_on(model, yielding(0), card_for(model, 4096, 1, 1), 0), 1, 1);

    voltaic_context_options options = yielding(0);
    options.min_parallel = 0;
    expect_slots(plan_on(model, options, card_for(model, 4096, N_PARALLEL, 2), 0), N_PARALLEL, 2);
    options = yielding(0);
    options.n_prefixes = N_USUAL;
    expect_slots(plan_on(model, options, card_for(model, 4096, 4, N_USUAL), 0), 4, N_USUAL);
    voltaic_model_close(model);
}

CASE(ON_HOST, cards_are_taken_for_the_preferred_context_as_far_as_they_help)
{
    voltaic_model *model = hybrid_trained_for(1 << 20);
    uint64_t card = card_for(model, PREFERRED, N_PARALLEL, N_USUAL);
    assert_int_equal(plan_on(model, yielding(0), card, card).n_stages, 1);
    assert_int_equal(plan_on(model, fixed(0, N_PARALLEL, 0), card - 1, card - 1).n_stages, 1);
    for (int32_t n_context = 0; n_context <= PREFERRED; n_context += PREFERRED) {
        struct planned both = plan_on(model, yielding(n_context), card - 1, card - 1);
        assert_int_equal(both.n_stages, 2);
        assert_int_equal(both.last.n_parallel, N_PARALLEL);
        assert_true(both.last.n_context >= PREFERRED);
        assert_int_equal(plan_on(model, yielding(n_context), card - 1, DRIVER_BYTES).n_stages, 1);
    }
    voltaic_model_close(model);

    model = hybrid_trained_for(8192);
    card = card_for(model, 8192, N_PARALLEL, N_USUAL);
    assert_int_equal(plan_on(model, yielding(0), card, card).n_stages, 1);
    voltaic_model_close(model);
}

CASE(ON_HOST, spare_memory_holds_more_prefixes_for_those_who_ask)
{
    voltaic_model *model = hybrid_trained_for(8192);
    expect_slots(plan_on(model, yielding(0), AMPLE, 0), N_PARALLEL, MAX_SPARE);
    expect_slots(plan_on(model, yielding(0), card_for(model, 8192, N_PARALLEL, 20), 0), N_PARALLEL, 20);
    expect_slots(plan_on(model, fixed(0, N_PARALLEL, 0), AMPLE, 0), N_PARALLEL, N_USUAL);
    voltaic_context_options options = yielding(0);
    options.n_prefixes = 3;
    expect_slots(plan_on(model, options, AMPLE, 0), N_PARALLEL, 3);

    options = yielding(0);
    options.max_prefixes = 4096;
    voltaic_load_options load = load_options("CPU", (struct setup){0});
    uint64_t usual_bytes = plan_with(model, load, fixed(0, N_PARALLEL, 0)).card_bytes;
    assert_in_range(plan_with(model, load, options).card_bytes - usual_bytes, 1, 512 << 20);
    voltaic_model_close(model);

    model = open_fixture(QWEN35MOE);
    expect_slots(plan_with(model, load, yielding(0)), N_PARALLEL, MAX_SPARE);
    load.n_offloaded_layers = 1;
    expect_slots(plan_with(model, load, yielding(0)), N_PARALLEL, N_USUAL);
    voltaic_model_close(model);
}

CASE(ON_CPU, a_context_gets_the_slots_of_its_plan_within_the_budget)
{
    static const int32_t slots[][2] = {{12, 3}, {N_PARALLEL, 20}};
    for (size_t i = 0; i < 2 * COUNT(slots); i++) {
        voltaic_model *model = hybrid_trained_for(8192);
        const int32_t *want = slots[i / 2];
        voltaic_context_options options = yielding(8192), exact = fixed(8192, want[0], want[1]);
        voltaic_load_options load = load_options(device, (struct setup){0});
        load.budget_bytes = plan_with(model, load, exact).card_bytes - DRIVER_BYTES;
        OK(voltaic_model_load(model, &load, i % 2 ? &exact : &options, &error));
        voltaic_context *context;
        voltaic_context_info info = {.size = sizeof info};
        OK(voltaic_context_open(&context, model, &options, &error));
        OK(voltaic_context_describe(context, &info, &error));
        assert_int_equal(info.n_parallel, want[0]);
        assert_int_equal(info.n_prefixes, want[1]);
        voltaic_context_close(context);
        voltaic_model_close(model);
    }
}
