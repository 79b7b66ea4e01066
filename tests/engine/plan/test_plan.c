/* The planner, on devices whose names and free memory are made up. */
#include "engine/plan/costs.h"
#include "engine/plan/drafters.h"
#include "engine/runtime/model.h"
#include "tests/support/edit.h"
#include "tests/support/mtp.h"
#include "tests/support/session.h"

enum { RESERVE = 256 << 20, KIB = 1024 };
static const size_t GIB = (size_t)1 << 30;

/* The planner only reads a device's name and asks its operations for sizes, so a relabelled CPU will do. */
static struct plan *cards_with(const size_t *free_bytes, int n_cards)
{
    struct device *cpu;
    struct error err;
    assert_int_equal(cpu_open(&cpu, 1, &err), STATUS_OK);
    struct plan *plan = temporary(sizeof *plan);
    for (plan->n_stages = 0; plan->n_stages < n_cards; plan->n_stages++) {
        struct device *card = memcpy(temporary(sizeof *card), cpu, sizeof *card);
        card->is_card = true;
        snprintf(card->name, sizeof card->name, "CUDA%d", plan->n_stages);
        plan->stages[plan->n_stages] =
            (struct stage_plan){.device = card, .free_bytes = free_bytes[plan->n_stages]};
    }
    cpu->api->close(cpu);
    return plan;
}

static voltaic_status try_plan(struct plan *plan, const voltaic_model *model, struct setup setup,
                               const float *split)
{
    voltaic_context_options options = context_options(setup);
    struct context_settings wanted;
    struct error err;
    assert_int_equal(read_context_options(&wanted, &options, &err), STATUS_OK);
    return publish(&error, plan_model(plan, &model->blueprint, &wanted, split, &err), &err);
}

static void expect_sound(const struct plan *plan, int32_t n_layers)
{
    int32_t next_layer = 0;
    for (const struct stage_plan *stage = plan->stages; stage < plan->stages + plan->n_stages; stage++) {
        assert_int_equal(stage->range.first_layer, next_layer);
        next_layer = stage->range.end_layer;
        assert_true(stage->weight_bytes + stage->cache_bytes + stage->scratch_bytes + RESERVE <=
                    stage->free_bytes);
    }
    assert_int_equal(next_layer, n_layers);
}

CASE(ON_HOST, a_contiguous_split_is_found_whenever_one_exists)
{
    enum { N_LAYERS = 4, N_TRIALS = 200 };
    voltaic_model *model = open_fixture(QWEN35);
    struct setup setup = {.n_context = 256, .chunk_rows = 8, .n_prefixes = -1};
    unsigned short seed[3] = {4, 5, 6};
    int n_fitting = 0;
    for (int trial = 0; trial < N_TRIALS; trial++) {
        size_t free_bytes[3];
        for (size_t i = 0; i < COUNT(free_bytes); i++)
            free_bytes[i] = RESERVE + nrand48(seed) % 4000 * KIB;
        struct plan *plan = cards_with(free_bytes, 3);
        bool exists = false;
        for (int a = 0; a <= N_LAYERS; a++)
            for (int b = 0; a + b <= N_LAYERS; b++)
                exists |=
                    !try_plan(plan, model, setup, (float[]){(float)a, (float)b, (float)(N_LAYERS - a - b)});
        assert_int_equal(try_plan(plan, model, setup, NULL), exists ? VOLTAIC_OK : VOLTAIC_ERROR_MEMORY);
        if (exists)
            expect_sound(plan, N_LAYERS);
        n_fitting += exists;
    }
    assert_in_range(n_fitting, N_TRIALS / 5, N_TRIALS * 4 / 5);
    voltaic_model_close(model);
}

/* The last four of its six layers stay together. */
CASE(ON_HOST, a_given_split_takes_the_nearest_cut_that_parts_no_shared_cache)
{
    static const int32_t cuts[] = {0, 1, 2, 2, 6, 6, 6};
    voltaic_model *model = open_fixture(GEMMA4_E);
    for (int wanted = 0; wanted <= 6; wanted++) {
        struct plan *plan = cards_with((size_t[]){GIB, GIB}, 2);
        OK(try_plan(plan, model, (struct setup){.n_context = 256},
                    (float[]){(float)wanted, (float)(6 - wanted)}));
        expect_sound(plan, 6);
        assert_int_equal(plan->stages[0].range.end_layer, cuts[wanted]);
    }
    voltaic_model_close(model);
}

static int32_t suggested_context(void)
{
    const char *advice = "the largest that fits is `n_context` ", *found = strstr(error.message, advice);
    return found ? (int32_t)strtol(found + strlen(advice), NULL, 10) : 0;
}

CASE(ON_HOST, a_context_that_cannot_fit_gives_the_largest_that_does)
{
    voltaic_model *model = open_fixture(QWEN3);
    for (int n_cards = 1; n_cards <= 2; n_cards++) {
        struct plan *plan = cards_with((size_t[]){GIB, GIB / 2}, n_cards);
        REFUSED(try_plan(plan, model, (struct setup){.n_context = INT32_MAX}, NULL), VOLTAIC_ERROR_MEMORY,
                "a context of 2147483647 tokens needs");
        int32_t largest = suggested_context();
        assert_true(largest > 100000);
        OK(try_plan(plan, model, (struct setup){.n_context = largest}, NULL));
        expect_sound(plan, 2);
        REFUSED(try_plan(plan, model, (struct setup){.n_context = largest + 1}, NULL), VOLTAIC_ERROR_MEMORY,
                "MiB free");
        assert_int_equal(suggested_context(), largest);
    }
    REFUSED(try_plan(cards_with((size_t[]){RESERVE + KIB}, 1), model, (struct setup){0}, NULL),
            VOLTAIC_ERROR_MEMORY, "does not fit at any context");
    voltaic_model_close(model);
}

CASE(ON_HOST, the_default_context_and_chunk_follow_the_memory)
{
    struct edit *edit = edit_fixture("qwen3");
    set_integer(edit, "qwen3.context_length", 1 << 20); /* 2 GiB of cache */
    voltaic_model *model = edited(edit);
    struct plan *roomy = cards_with((size_t[]){4 * GIB}, 1), *tight = cards_with(&GIB, 1);
    struct plan *pair = cards_with((size_t[]){4 * GIB, 4 * GIB}, 2);
    OK(try_plan(roomy, model, (struct setup){0}, NULL));
    assert_int_equal(roomy->settings.n_context, 1 << 20);
    assert_int_equal(roomy->settings.chunk_rows, 2048);
    OK(try_plan(pair, model, (struct setup){0}, NULL));
    assert_int_equal(pair->settings.chunk_rows, 512);
    struct plan *four = cards_with((size_t[]){4 * GIB, 4 * GIB, 4 * GIB, 4 * GIB}, 4);
    OK(try_plan(four, model, (struct setup){0}, NULL));
    assert_int_equal(four->settings.chunk_rows, 256);

    OK(try_plan(tight, model, (struct setup){0}, NULL));
    expect_sound(tight, 2);
    int32_t n_context = tight->settings.n_context;
    assert_int_equal(tight->settings.chunk_rows, 512);
    REFUSED(try_plan(tight, model, (struct setup){.n_context = n_context + 1}, NULL), VOLTAIC_ERROR_MEMORY,
            "`n_context`");

    size_t scratch_bytes = roomy->stages[0].scratch_bytes;
    OK(try_plan(roomy, model, (struct setup){.n_context = 2048}, NULL));
    assert_int_equal(roomy->stages[0].scratch_bytes, scratch_bytes);
    voltaic_model_close(model);
}

/* Only the planner sees such a model, so its tensors need no data. */
static voltaic_model *inflated(const struct fixture *fixture, int32_t n_hidden, int32_t n_vocab)
{
    voltaic_model *model = open_fixture(fixture);
    for (int32_t l = 0; l < model->config.n_layers; l++)
        model->config.layers[l].n_hidden = n_hidden;
    model->config.n_vocab = n_vocab;
    for (struct gguf_tensor *tensor = model->file.tensors;
         tensor < model->file.tensors + model->file.n_tensors; tensor++) {
        const char *name = text_of("%.*s", GGUF_PRINT(tensor->name));
        if (strstr(name, "ffn_") && tensor->rank == 2)
            tensor->shape[strstr(name, "down") ? 0 : 1] = n_hidden;
        if (strcmp(name, "token_embd.weight") == 0 || strcmp(name, "output.weight") == 0)
            tensor->shape[1] = n_vocab;
    }
    return model;
}

CASE(ON_HOST, cards_of_16_16_and_12_gb_hold_a_large_output_matrix)
{
    voltaic_model *model = inflated(QWEN35, 8 << 20, 46 << 20);
    struct setup setup = {.n_context = 256, .chunk_rows = 1};
    struct plan *plan =
        cards_with((size_t[]){16 * GIB, 13 * GIB, 12 * GIB}, 3); /* the second is partly taken */
    OK(try_plan(plan, model, setup, NULL));
    expect_sound(plan, 4);
    REFUSED(try_plan(plan, model, setup, (float[]){16, 13, 12}), VOLTAIC_ERROR_MEMORY, "on CUDA");
    voltaic_model_close(model);
}

static void expect_first_layers(struct plan *plan, const voltaic_model *model, int32_t n_layers)
{
    OK(try_plan(plan, model, (struct setup){.n_context = 256, .chunk_rows = 8}, NULL));
    expect_sound(plan, model->config.n_layers);
    assert_int_equal(plan->stages[0].range.end_layer, n_layers);
}

CASE(ON_HOST, layers_are_shared_by_time_as_far_as_memory_allows)
{
    voltaic_model *model = inflated(QWEN35, 1 << 18, QWEN35->n_vocab);
    struct plan *plan = cards_with((size_t[]){64 * GIB, 2 * GIB}, 2);
    expect_first_layers(plan, model, 2);
    plan->stages[1].device->n_cores *= 3;
    expect_first_layers(plan, model, 1);

    const struct stage_plan *fast = &plan->stages[1];
    plan->stages[1].free_bytes = RESERVE + fast->weight_bytes + fast->cache_bytes + fast->scratch_bytes - 1;
    expect_first_layers(plan, model, 2);
    voltaic_model_close(model);
}

/* The last card has room for its layers, but not for the block too. */
CASE(ON_HOST, a_block_moves_layers_only_between_like_cards)
{
    voltaic_model *model = edited(with_mtp(QWEN35, MTP_GOOD));
    struct blueprint with_block = model->blueprint;
    with_block.mtp_file = &model->file;
    voltaic_context_options options = context_options((struct setup){.n_context = 512, .chunk_rows = 16});
    struct context_settings wanted;
    assert_int_equal(read_context_options(&wanted, &options, &(struct error){0}), STATUS_OK);
    for (int are_alike = 0; are_alike < 2; are_alike++) {
        struct plan *plan = cards_with((size_t[]){GIB, GIB}, 2);
        struct stage_plan *last = &plan->stages[1];
        last->route.tensor_attention = !are_alike;
        OK(try_plan(plan, model, (struct setup){.n_context = 512, .chunk_rows = 16, .drafters = "none"},
                    NULL));
        int32_t before = last->range.first_layer;
        struct plan roomy = *plan;
        add_drafters(&roomy, &with_block, &wanted, LAYERS_ARE_SPLIT);
        last->free_bytes = RESERVE + needed_bytes(&roomy.stages[1]) - 1;
        add_drafters(plan, &with_block, &wanted, LAYERS_MAY_MOVE);
        assert_int_equal(plan->settings.uses_mtp, are_alike);
        assert_int_equal(last->range.first_layer > before, are_alike);
    }
    voltaic_model_close(model);
}

CASE(ON_HOST, assumed_cards_are_planned_for_but_never_loaded)
{
    voltaic_model *model = inflated(QWEN35, 1 << 22, QWEN35->n_vocab);
    voltaic_load_options load = load_options(NULL, (struct setup){0});
    const uint64_t cards[MAX_STAGES + 1] = {6 * GIB, 6 * GIB};
    load.assumed_cards = cards;
    load.n_assumed_cards = 1;
    REFUSED(voltaic_model_plan(model, &load, NULL, NULL, NULL, &error), VOLTAIC_ERROR_MEMORY, "more cards");
    load.n_assumed_cards = 2;
    OK(voltaic_model_plan(model, &load, NULL, NULL, NULL, &error));
    REFUSED(voltaic_model_load(model, &load, NULL, &error), VOLTAIC_ERROR_ARGUMENT, "not loaded");
    load.n_assumed_cards = COUNT(cards);
    REFUSED(voltaic_model_plan(model, &load, NULL, NULL, NULL, &error), VOLTAIC_ERROR_LIMIT,
            "the limit is 16");
    voltaic_model_close(model);
}

CASE(ON_HOST, the_default_chunk_keeps_scratch_under_768_mib)
{
    voltaic_model *model = inflated(QWEN3, 1 << 17, QWEN3->n_vocab);
    struct plan *plan = cards_with((size_t[]){16 * GIB}, 1);
    OK(try_plan(plan, model, (struct setup){.n_context = 8192}, NULL));
    assert_int_equal(plan->settings.chunk_rows, 256);
    assert_in_range(plan->stages[0].scratch_bytes, 384 << 20, 768 << 20);
    OK(try_plan(plan, model, (struct setup){.n_context = 8192, .chunk_rows = 4096}, NULL));
    assert_int_equal(plan->settings.chunk_rows, 4096);
    voltaic_model_close(model);
}

CASE(ON_HOST, a_mixture_keeps_long_chunks_unless_they_cost_the_context_that_was_asked_for)
{
    struct edit *edit = edit_fixture("qwen3moe");
    set_integer(edit, "qwen3moe.context_length", 1 << 22); /* 4 GiB of cache */
    voltaic_model *model = edited(edit);
    for (int n_cards = 1; n_cards <= 2; n_cards++) {
        struct plan *plan = cards_with((size_t[]){GIB, GIB}, n_cards);
        OK(try_plan(plan, model, (struct setup){0}, NULL));
        assert_int_equal(plan->settings.chunk_rows, 2048 / n_cards);
        OK(try_plan(plan, model, (struct setup){.n_context = plan->settings.n_context + 1}, NULL));
        assert_int_equal(plan->settings.chunk_rows, 1024 / n_cards);
    }
    voltaic_model_close(model);
}

static struct plan *cmps(int n_cards)
{
    struct plan *plan = cards_with((size_t[]){GIB, GIB, GIB, GIB, GIB, GIB}, n_cards);
    for (int s = 0; s < n_cards; s++)
        plan->stages[s].device->n_cores = 68;
    return plan;
}

CASE(ON_HOST, a_mixtures_chunk_shrinks_with_its_stages_unless_experts_are_offloaded)
{
    static const int32_t chunks[] = {2048, 1024, 512, 512};
    voltaic_model *model = open_fixture(QWEN35MOE);
    for (int n_cards = 1; n_cards <= 4; n_cards++) {
        struct plan *plan = cards_with((size_t[]){GIB, GIB, GIB, GIB}, n_cards);
        OK(try_plan(plan, model, (struct setup){.n_context = 4096}, NULL));
        assert_int_equal(plan->settings.chunk_rows, chunks[n_cards - 1]);
        plan->n_offloaded = 1;
        OK(try_plan(plan, model, (struct setup){.n_context = 4096}, NULL));
        assert_int_equal(plan->settings.chunk_rows, 2048);
    }
    voltaic_model_close(model);
}

CASE(ON_HOST, a_mixture_takes_short_chunks_if_its_links_set_the_pace)
{
    voltaic_model *model = open_fixture(QWEN4EXP);
    for (int n_cards = 1; n_cards <= 2; n_cards++) {
        struct plan *plan = cmps(n_cards);
        OK(try_plan(plan, model, (struct setup){.n_context = 4096}, NULL));
        assert_int_equal(plan->settings.chunk_rows, n_cards == 1 ? 2048 : 256);
        plan->n_offloaded = 1;
        OK(try_plan(plan, model, (struct setup){.n_context = 4096}, NULL));
        assert_int_equal(plan->settings.chunk_rows, 2048);
    }
    voltaic_model_close(model);
}

/* Flash-Next's sizes. A residual takes 0.2 ms on a link, and the layers 0.45 ms on one card. */
CASE(ON_HOST, links_set_the_pace_of_wide_residuals_on_many_slow_links)
{
    static const struct {
        const char *key;
        int32_t value;
    } sizes[] = {{"block_count", 48},
                 {"embedding_length", 2560},
                 {"embedding_length_per_layer_input", 640},
                 {"full_attention_interval", 4},
                 {"attention.head_count", 24},
                 {"attention.compress_ratios", 4},
                 {"attention.indexer.top_k", 2048},
                 {"ssm.group_count", 16},
                 {"ssm.time_step_rank", 48},
                 {"ssm.inner_size", 6144},
                 {"expert_count", 512},
                 {"expert_used_count", 10},
                 {"expert_feed_forward_length", 640},
                 {"hyper_connection.low_rank", 320}};
    struct edit *edit = edit_fixture(QWEN4EXP->name);
    for (size_t i = 0; i < COUNT(sizes); i++)
        set_integer(edit, text_of("qwen4exp.%s", sizes[i].key), sizes[i].value);
    voltaic_model *model = edited(edit);
    struct config *config = &model->config;
    for (int n_cards = 1; n_cards <= 6; n_cards++)
        assert_int_equal(is_bound_by_links(cmps(n_cards), config), n_cards >= 3);

    struct plan *with_tensor_cores = cmps(6);
    with_tensor_cores->stages[0].route.tensor_rows = 64;
    assert_false(is_bound_by_links(with_tensor_cores, config));
    config->residual_width = config->n_embedding;
    assert_false(is_bound_by_links(cmps(6), config));
    voltaic_model_close(model);
}

/* As in Gemma 3 12B, but in two layers of many heads. */
static voltaic_model *with_windows_of_320_mib(void)
{
    voltaic_model *model = open_fixture(GEMMA3);
    model->config.n_context = 131072;
    for (int32_t l = 0; l < model->config.n_layers; l++) {
        struct attention_config *attention = &model->config.layers[l].attention;
        attention->window = attention->window ? 1024 : 0;
        attention->n_heads = attention->n_kv_heads = 160;
    }
    for (struct gguf_tensor *tensor = model->file.tensors;
         tensor < model->file.tensors + model->file.n_tensors; tensor++) {
        const char *name = text_of("%.*s", GGUF_PRINT(tensor->name));
        if (strstr(name, "attn_") && tensor->rank == 2)
            tensor->shape[strstr(name, "output") ? 0 : 1] = kv_width(model->config.layers);
    }
    return model;
}

static size_t cache_mib(const voltaic_model *model, struct setup setup)
{
    struct plan *plan = cards_with((size_t[]){64 * GIB}, 1);
    OK(try_plan(plan, model, setup, NULL));
    return plan->stages[0].cache_bytes >> 20;
}

/* A page is 10 MiB in each of three layers, of which one is global. */
CASE(ON_HOST, a_local_layer_takes_its_window_and_a_span_at_any_context)
{
    voltaic_model *model = with_windows_of_320_mib();
    for (int32_t n_pages = 512; n_pages <= 2048; n_pages *= 4) {
        struct setup setup = {.n_context = 64 * n_pages, .n_prefixes = -1};
        assert_int_equal(cache_mib(model, setup), 10 * n_pages + 320 + 160);
        setup = (struct setup){.n_context = 64 * n_pages, .n_parallel = 4};
        assert_int_equal(cache_mib(model, setup), 10 * (n_pages + 3 + 3) + (4 + 3) * (320 + 80));
    }
    /* Here the shared pages are smaller than the rings would be. */
    assert_int_equal(cache_mib(model, (struct setup){.n_context = 4096, .n_parallel = 4}),
                     3 * 10 * (64 + 3 + 3));
    voltaic_model_close(model);
}

CASE(ON_HOST, a_global_layer_outweighs_two_local_ones)
{
    voltaic_model *model = with_windows_of_320_mib();
    for (int32_t global = 0; global <= 2; global += 2) {
        for (int32_t l = 0; l < model->config.n_layers; l++)
            model->config.layers[l].attention.window = l == global ? 0 : 1024;
        struct plan *plan = cards_with((size_t[]){64 * GIB, 64 * GIB}, 2);
        OK(try_plan(plan, model, (struct setup){.n_context = 8192}, NULL));
        assert_int_equal(plan->stages[0].range.end_layer, global ? 2 : 1);
    }
    voltaic_model_close(model);
}

CASE(ON_HOST, layers_that_share_a_cache_keep_one_and_stay_together)
{
    voltaic_model *model = with_windows_of_320_mib();
    struct setup setup = {.n_context = 4096, .n_prefixes = -1};
    for (int32_t l = 0; l < model->config.n_layers; l++)
        model->config.layers[l].attention.window = 0;
    for (int32_t reader = 1; reader <= 2; reader++) {
        model->config.layers[reader].attention.kv_distance = 1;
        assert_int_equal(cache_mib(model, setup), 2 * 10 * 64);
        struct plan *plan = cards_with((size_t[]){64 * GIB, 64 * GIB}, 2);
        OK(try_plan(plan, model, setup, NULL));
        assert_int_equal(plan->stages[0].range.end_layer, reader == 1 ? 2 : 1);
        OK(try_plan(plan, model, setup, (float[]){(float)reader, (float)(3 - reader)}));
        assert_int_equal(plan->stages[0].range.end_layer, reader + 1);
        model->config.layers[reader].attention.kv_distance = 0;
    }
    voltaic_model_close(model);
}

CASE(ON_HOST, the_largest_context_with_a_window_is_found_with_rings_or_without)
{
    voltaic_model *model = with_windows_of_320_mib();
    for (size_t n_gib = 2; n_gib <= 8; n_gib *= 2) {
        struct plan *plan = cards_with((size_t[]){n_gib * GIB}, 1);
        struct setup setup = {.n_context = 131072, .n_parallel = 4};
        REFUSED(try_plan(plan, model, setup, NULL), VOLTAIC_ERROR_MEMORY, "largest that fits");
        setup.n_context = suggested_context();
        OK(try_plan(plan, model, setup, NULL));
        expect_sound(plan, 3);
        assert_int_equal(
            size_capacity(&(struct dimensions){0}, &model->blueprint, &plan->settings).ring_pages > 0,
            n_gib == 8);
        setup.n_context++;
        REFUSED(try_plan(plan, model, setup, NULL), VOLTAIC_ERROR_MEMORY, "largest that fits");
    }
    voltaic_model_close(model);
}

CASE(ON_HOST, stages_on_one_card_share_its_memory_and_copy_tied_embeddings)
{
    voltaic_model *model = open_fixture(LLAMA);
    struct plan *single = cards_with(&GIB, 1), *pair = cards_with((size_t[]){GIB, GIB}, 2);
    struct setup setup = {.n_context = 700000}; /* 1 GiB of cache, in three layers */
    OK(try_plan(pair, model, setup, NULL));
    pair->stages[1].device = pair->stages[0].device;
    REFUSED(try_plan(pair, model, setup, NULL), VOLTAIC_ERROR_MEMORY, "on CUDA0");

    OK(try_plan(single, model, (struct setup){0}, NULL));
    OK(try_plan(pair, model, (struct setup){0}, NULL));
    size_t table_bytes = gguf_find_tensor(&model->file, "token_embd.weight")->bytes;
    assert_in_range(pair->stages[0].weight_bytes + pair->stages[1].weight_bytes -
                        single->stages[0].weight_bytes,
                    table_bytes, table_bytes + ARENA_ALIGNMENT);
    assert_true(single->stages[0].weight_bytes < model->file.n_bytes * 103 / 100);
    voltaic_model_close(model);
}

static size_t planned_bytes(const struct plan *plan)
{
    size_t bytes = 0;
    for (const struct stage_plan *stage = plan->stages; stage < plan->stages + plan->n_stages; stage++)
        bytes += needed_bytes(stage);
    return bytes;
}

CASE(ON_HOST, a_budget_is_filled_but_not_passed_by_the_stages_of_a_card)
{
    struct edit *edit = edit_fixture("qwen3");
    set_integer(edit, "qwen3.context_length", 1 << 22); /* 8 GiB of cache */
    voltaic_model *model = edited(edit);
    for (int n_stages = 1; n_stages <= 2; n_stages++) {
        struct plan *plan = cards_with((size_t[]){4 * GIB, 4 * GIB}, n_stages);
        plan->stages[n_stages - 1].device = plan->stages[0].device;
        plan->budget_bytes = 2 * GIB;
        OK(try_plan(plan, model, (struct setup){0}, NULL));
        assert_in_range(planned_bytes(plan) + RESERVE + DRIVER_BYTES, 2 * GIB - 1024 * KIB, 2 * GIB);
        plan->budget_bytes = 64 * GIB;
        OK(try_plan(plan, model, (struct setup){0}, NULL));
        assert_in_range(planned_bytes(plan) + RESERVE, 4 * GIB - 1024 * KIB, 4 * GIB);
    }
    voltaic_model_close(model);
}

CASE(ON_HOST, a_budget_that_is_too_small_gives_the_least_that_is_enough)
{
    voltaic_model *model = open_fixture(QWEN3);
    struct plan *plan = cards_with((size_t[]){4 * GIB}, 1);
    struct setup setup = {.n_context = 100000, .chunk_rows = 8};
    plan->budget_bytes = 900 << 20;
    REFUSED(try_plan(plan, model, setup, NULL), VOLTAIC_ERROR_MEMORY, "(`budget_bytes`) is 900 MiB");
    size_t enough_mib = strtoul(strstr(error.message, "needs ") + strlen("needs "), NULL, 10);
    plan->budget_bytes = enough_mib << 20;
    OK(try_plan(plan, model, setup, NULL));
    plan->budget_bytes = (enough_mib - 1) << 20;
    REFUSED(try_plan(plan, model, setup, NULL), VOLTAIC_ERROR_MEMORY, "the largest that fits is `n_context`");
    plan->budget_bytes = 1;
    REFUSED(try_plan(plan, model, setup, NULL), VOLTAIC_ERROR_MEMORY, "does not fit at any context");
    voltaic_model_close(model);
}

static void add_stage_bytes(void *total, const voltaic_stage_info *stage)
{
    *(uint64_t *)total += stage->weight_bytes + stage->cache_bytes + stage->scratch_bytes;
}

CASE(ON_BOTH, the_weights_and_all_open_contexts_share_one_budget)
{
    voltaic_model *model = open_fixture(QWEN3);
    struct setup setup = {.n_stages = 2, .n_context = 256, .chunk_rows = 8, .selectors = "route=dp4a"};
    voltaic_load_options load = load_options(device, setup);
    voltaic_context_options options = context_options(setup);
    uint64_t exact_bytes = RESERVE + (strcmp(device, "CPU") == 0 ? 0 : DRIVER_BYTES);
    OK(voltaic_model_plan(model, &load, &options, add_stage_bytes, &exact_bytes, &error));
    load.budget_bytes = exact_bytes;
    OK(voltaic_model_load(model, &load, &options, &error));

    voltaic_context *first, *second;
    voltaic_context_options longer = options;
    longer.n_context += 64;
    REFUSED(voltaic_context_open(&first, model, &longer, &error), VOLTAIC_ERROR_MEMORY,
            "fits is `n_context` 256");
    OK(voltaic_context_open(&first, model, &options, &error));
    REFUSED(voltaic_context_open(&second, model, &options, &error), VOLTAIC_ERROR_MEMORY, "budget");
    voltaic_context_close(first);
    OK(voltaic_context_open(&second, model, &options, &error));
    voltaic_context_close(second);
    voltaic_model_close(model);
}

CASE(ON_BOTH, a_load_that_cannot_fit_fails_and_may_be_repeated)
{
    voltaic_model *model = open_fixture(QWEN3);
    voltaic_load_options load = load_options(device, (struct setup){0});
    voltaic_context_options huge = context_options((struct setup){.n_context = INT32_MAX});
    REFUSED(voltaic_model_load(model, &load, &huge, &error), VOLTAIC_ERROR_MEMORY,
            "the largest that fits is `n_context`");
    struct session session = start(model, device, (struct setup){0});
    voltaic_context *context;
    REFUSED(voltaic_context_open(&context, model, &huge, &error), VOLTAIC_ERROR_MEMORY,
            "the largest that fits is `n_context`");
    assert_null(context);
    stop(&session);
}
