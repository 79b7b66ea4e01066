/* Mixtures whose experts stay in host memory. */
#include "kernels/stopwatch.h"
#include "tests/support/cards/simulated.h"
#include "tests/support/edit.h"
#include "tests/support/session.h"

#include <math.h>

enum { FIXTURE_LAYERS = 2, ALL = INT32_MAX, RESERVE = 256 << 20, MIB = 1 << 20 };
enum { N_PROMPT = 110, N_GENERATED = 8 };

/* A fixture whose layers repeat. */
static struct edit *deepened(const struct fixture *fixture, const char *architecture, int n_layers)
{
    struct edit *edit = edit_fixture(fixture->name);
    set_integer(edit, text_of("%s.block_count", architecture), n_layers);
    for (size_t i = 0, n_tensors = edit->n_tensors; i < n_tensors; i++) {
        const char *name = text_of("%.*s", GGUF_PRINT(edit->tensors[i].name));
        if (strncmp(name, "blk.", strlen("blk.")) != 0)
            continue;
        char *rest;
        for (long l = strtol(name + strlen("blk."), &rest, 10) + FIXTURE_LAYERS; l < n_layers;
             l += FIXTURE_LAYERS)
            copy_tensor(edit, name, text_of("blk.%ld%s", l, rest));
    }
    return edit;
}

enum { LLAMA_LAYERS = 9, LLAMA_EXPERTS = 6, LLAMA_USED = 2 };

static voltaic_model *deep_llama(void)
{
    return edited(deepened(LLAMA_MOE, "llama", LLAMA_LAYERS));
}

static voltaic_model *deep_qwen(void)
{
    return edited(deepened(QWEN35MOE, "qwen35moe", 6));
}

struct planned {
    voltaic_stage_info stages[3];
    int n_stages, n_offloaded;
    char log[2048];
};

static void take_stage(void *user, const voltaic_stage_info *stage)
{
    struct planned *planned = user;
    planned->stages[planned->n_stages++] = *stage;
    planned->n_offloaded += stage->n_offloaded_layers;
}

static void take_log_line(void *user, int32_t level, const char *line)
{
    (void)level;
    struct planned *planned = user;
    size_t length = strlen(planned->log);
    snprintf(planned->log + length, sizeof planned->log - length, "%s\n", line);
}

static voltaic_status try_plan(struct planned *planned, const voltaic_model *model, voltaic_load_options load,
                               struct setup setup)
{
    *planned = (struct planned){0};
    voltaic_context_options options = context_options(setup);
    load.log = take_log_line;
    load.user = planned;
    return voltaic_model_plan(model, &load, &options, take_stage, planned, &error);
}

static uint64_t device_bytes(const voltaic_stage_info *stage)
{
    return stage->weight_bytes + stage->cache_bytes + stage->scratch_bytes;
}

static uint64_t frame_bytes(const voltaic_stage_info *stage)
{
    return stage->expert_pool_bytes / stage->n_expert_slots;
}

static uint64_t counted(const struct session *session, const char *name)
{
    return reported(session, VOLTAIC_REPORT_COUNT, name);
}

/* ---- Results ---- */

/* In chunks of 48 rows, the prompt has two that fetch ahead and one that does not. */
static const struct outcome *exercise(const struct session *session)
{
    voltaic_request_options options = sampled(N_GENERATED, 7);
    options.score_prompt = 1;
    return run_one(session, fixture_tokens(N_PROMPT), N_PROMPT, options);
}

/* As the refusal of a smaller one gives it. */
static uint64_t smallest_cache(const voltaic_model *model, const char *device, struct setup setup,
                               uint64_t *frame)
{
    setup.expert_cache_bytes = 1;
    REFUSED(try_plan(&(struct planned){0}, model, load_options(device, setup), setup), VOLTAIC_ERROR_LIMIT,
            "too small for a step");
    char *rest;
    uint64_t n_slots = strtoul(strstr(error.message, "needs ") + strlen("needs "), &rest, 10);
    *frame = strtoul(rest + strlen(" slots of "), NULL, 10);
    expect_phrase(error.message,
                  text_of("`expert_pool_bytes` %d MiB", (int)((n_slots * *frame + MIB - 1) / MIB)));
    return n_slots * *frame;
}

static void expect_caches_to_change_no_bit(voltaic_model *(*open)(void), const char *device,
                                           struct setup setup)
{
    struct session session = start(open(), device, (struct setup){.chunk_rows = setup.chunk_rows});
    const struct outcome *want = exercise(&session);
    assert_int_equal(counted(&session, "expert_hits") + counted(&session, "expert_misses"), 0);
    stop(&session);

    for (setup.n_stages = 1; setup.n_stages <= 3; setup.n_stages += 2) {
        voltaic_model *model = open();
        uint64_t frame, smallest = smallest_cache(model, device, setup, &frame);
        const uint64_t sizes[] = {smallest, smallest + frame, smallest + 5 * frame, 0};
        session = start(model, device, setup);
        struct setup sized = setup;
        for (size_t i = 0; i < COUNT(sizes); i++) {
            sized.expert_cache_bytes = sizes[i];
            sized.selectors = i == 1 ? "graphs=off" : NULL;
            restart(&session, sized);
            expect_same_outcome(exercise(&session), want);
            assert_true(counted(&session, "expert_misses") > 0);
            if (sizes[i] == 0)
                assert_int_equal(counted(&session, "expert_evictions"), 0);
            else if (i == 0 && setup.n_stages == 1)
                assert_true(counted(&session, "expert_evictions") > 0);
        }
        sized.expert_cache_bytes = smallest - 1;
        voltaic_context_options options = context_options(sized);
        REFUSED(voltaic_context_open(&(voltaic_context *){NULL}, model, &options, &error),
                VOLTAIC_ERROR_LIMIT, "too small");
        stop(&session);
    }
}

CASE(ON_BOTH | HEAVY, expert_caches_of_any_size_change_no_bit_of_llama)
{
    expect_caches_to_change_no_bit(deep_llama, device, (struct setup){.chunk_rows = 48, .n_offloaded = ALL});
}

CASE(ON_BOTH | LENGTHY, expert_caches_of_any_size_change_no_bit_of_qwen35)
{
    expect_caches_to_change_no_bit(deep_qwen, device, (struct setup){.chunk_rows = 48, .n_offloaded = ALL});
}

CASE(ON_BOTH | LENGTHY, expert_caches_for_some_layers_or_for_single_rows_change_no_bit)
{
    expect_caches_to_change_no_bit(deep_llama, device, (struct setup){.chunk_rows = 48, .n_offloaded = 4});
    expect_caches_to_change_no_bit(deep_llama, device, (struct setup){.chunk_rows = 1, .n_offloaded = ALL});
}

CASE(ON_CPU | HEAVY, requests_that_share_steps_and_the_smallest_expert_cache_change_no_bit)
{
    enum { N_REQUESTS = 9 };
    struct outcome *outcomes[2];
    for (int is_offloaded = 0; is_offloaded < 2; is_offloaded++) {
        struct setup setup = {.chunk_rows = 48, .n_parallel = 4, .n_offloaded = is_offloaded ? ALL : 0};
        voltaic_model *model = deep_llama();
        setup.expert_cache_bytes = is_offloaded ? smallest_cache(model, device, setup, &(uint64_t){0}) : 0;
        struct session session = start(model, device, setup);
        outcomes[is_offloaded] = temporary(N_REQUESTS * sizeof **outcomes);
        for (int i = 0; i < N_REQUESTS; i++)
            submit(&session, &outcomes[is_offloaded][i], fixture_tokens(N_PROMPT) + i, 1 + i * 17 % 50,
                   sampled(2 + i, i));
        run_all(&session, outcomes[is_offloaded], N_REQUESTS);
        assert_int_equal(counted(&session, "expert_evictions") > 0, is_offloaded);
        stop(&session);
    }
    for (int i = 0; i < N_REQUESTS; i++)
        expect_same_outcome(&outcomes[1][i], &outcomes[0][i]);
}

CASE(ON_BOTH, the_report_counts_each_lookup_and_its_bytes)
{
    enum { N_LOOKUPS = N_GENERATED * LLAMA_LAYERS * LLAMA_USED };
    struct setup setup = {.chunk_rows = 1, .n_offloaded = ALL};
    voltaic_model *model = deep_llama();
    uint64_t frame;
    setup.expert_cache_bytes = smallest_cache(model, device, setup, &frame);
    assert_int_equal(setup.expert_cache_bytes, LLAMA_USED * frame);
    struct session session = start(model, device, setup);
    run_one(&session, fixture_tokens(1), 1, greedy(N_GENERATED));
    assert_int_equal(counted(&session, "expert_hits"), 0);
    assert_int_equal(counted(&session, "expert_misses"), N_LOOKUPS);
    assert_int_equal(counted(&session, "expert_evictions"), N_LOOKUPS - LLAMA_USED);

    setup.expert_cache_bytes = 0;
    restart(&session, setup);
    run_one(&session, fixture_tokens(1), 1, greedy(N_GENERATED));
    uint64_t n_misses = counted(&session, "expert_misses"), bytes = counted(&session, "expert_bytes");
    uint64_t n_fetched = n_misses + counted(&session, "expert_guesses");
    assert_in_range(bytes, n_fetched * frame / 2, n_fetched * frame);
    assert_true(counted(&session, "link_bytes") > bytes);
    run_one(&session, fixture_tokens(1), 1, greedy(N_GENERATED));
    assert_int_equal(counted(&session, "expert_misses"), n_misses);
    assert_int_equal(counted(&session, "expert_hits"), 2 * N_LOOKUPS - n_misses);
    assert_int_equal(counted(&session, "graph_replays"), 2 * N_GENERATED);
    stop(&session);
}

CASE(ON_BOTH, decoding_keeps_its_latest_experts_and_a_prompt_spares_them)
{
    enum { N_HOT = LLAMA_LAYERS * LLAMA_USED };
    struct setup setup = {.chunk_rows = 48, .n_offloaded = ALL};
    voltaic_model *model = deep_llama();
    uint64_t frame;
    setup.expert_cache_bytes = smallest_cache(model, device, setup, &frame) + N_HOT * frame;
    struct session session = start(model, device, setup);
    const voltaic_token *tokens = fixture_tokens(N_PROMPT);
    for (int i = 0; i < 6; i++) {
        run_one(&session, tokens + i, 1, greedy(1));
        run_one(&session, tokens, i % 2 ? 20 : 48, greedy(1));
        uint64_t n_misses = counted(&session, "expert_misses");
        run_one(&session, tokens + i, 1, greedy(1));
        assert_int_equal(counted(&session, "expert_misses"), n_misses);
    }
    assert_true(counted(&session, "expert_evictions") > 0);
    stop(&session);
}

/* The layers' routers differ, but a token alone chooses in each, so every guess is right. A cache of fewer
 * frames than a token needs has lost each expert by the time that it is needed again. */
CASE(ON_BOTH, a_guessed_expert_turns_a_miss_into_a_hit_and_changes_no_bit)
{
    enum {
        N_GUESSES = N_GENERATED * (LLAMA_LAYERS - 1),
        N_LOOKUPS = N_GENERATED * LLAMA_LAYERS * LLAMA_USED
    };
    struct session resident = start(deep_llama(), device, (struct setup){.chunk_rows = 1});
    const struct outcome *want = run_one(&resident, fixture_tokens(1), 1, sampled(N_GENERATED, 1));
    assert_int_equal(counted(&resident, "expert_guesses"), 0);
    stop(&resident);

    struct setup setup = {.chunk_rows = 1, .n_offloaded = ALL};
    voltaic_model *model = deep_llama();
    uint64_t frame, bytes[2];
    smallest_cache(model, device, setup, &frame);
    setup.expert_cache_bytes = (LLAMA_EXPERTS + LLAMA_USED + 1) * frame;
    struct session session = start(model, device, setup);
    for (int is_on = 0; is_on < 2; is_on++) {
        setup.selectors = is_on ? NULL : "guess-experts=off";
        restart(&session, setup);
        expect_same_outcome(run_one(&session, fixture_tokens(1), 1, sampled(N_GENERATED, 1)), want);
        assert_int_equal(reported(&session, VOLTAIC_REPORT_SELECTOR, "guess-experts"), is_on * N_GUESSES);
        assert_int_equal(counted(&session, "expert_guesses"), is_on * N_GUESSES);
        assert_int_equal(counted(&session, "expert_guesses_right"), is_on * N_GUESSES);
        assert_int_equal(counted(&session, "expert_hits"), is_on * N_GUESSES);
        assert_int_equal(counted(&session, "expert_misses"), N_LOOKUPS - is_on * N_GUESSES);
        bytes[is_on] = counted(&session, "expert_bytes");
    }
    assert_int_equal(bytes[true], bytes[false]);
    stop(&session);
}

/* Here the layers write the values that the routers read, so some guesses are wrong. */
CASE(ON_BOTH, a_wrong_guess_changes_no_bit)
{
    const struct outcome *outcomes[2];
    for (int is_offloaded = 0; is_offloaded < 2; is_offloaded++) {
        struct edit *edit = deepened(LLAMA_MOE, "llama", LLAMA_LAYERS);
        for (int l = 0; l < LLAMA_LAYERS; l++) {
            size_t n_values;
            float *router = floats_of(edit, text_of("blk.%d.ffn_gate_inp.weight", l), &n_values);
            for (size_t i = 0; i < n_values; i++)
                router[i] = sinf((float)(i * i + l));
        }
        struct setup setup = {.chunk_rows = 1, .n_offloaded = is_offloaded ? ALL : 0};
        voltaic_model *model = edited(edit);
        if (is_offloaded)
            setup.expert_cache_bytes = LLAMA_EXPERTS * smallest_cache(model, device, setup, &(uint64_t){0});
        struct session session = start(model, device, setup);
        outcomes[is_offloaded] = run_one(&session, fixture_tokens(9), 9, sampled(N_GENERATED, 1));
        if (is_offloaded)
            assert_in_range(counted(&session, "expert_guesses_right"), 1,
                            counted(&session, "expert_guesses") - 1);
        stop(&session);
    }
    expect_same_outcome(outcomes[true], outcomes[false]);
}

static int32_t cancel_at_third_call(void *n_calls, uint64_t done_bytes, uint64_t total_bytes)
{
    assert_true(done_bytes == 0 && total_bytes > 0);
    return ++*(int *)n_calls == 3;
}

CASE(ON_BOTH, a_load_can_be_cancelled_while_it_pins_and_then_repeated)
{
    struct setup setup = {.n_offloaded = ALL};
    voltaic_model *model = deep_llama();
    voltaic_load_options load = load_options(device, setup);
    voltaic_context_options options = context_options(setup);
    load.progress = cancel_at_third_call;
    load.user = &(int){0};
    REFUSED(voltaic_model_load(model, &load, &options, &error), VOLTAIC_ERROR_CANCELLED, "cancelled");
    struct session session = start(model, device, setup);
    assert_int_equal(run_one(&session, fixture_tokens(9), 9, greedy(2))->n_generated, 2);
    stop(&session);
}

/* ---- Plans ---- */

static const struct setup modest = {.n_context = 64, .chunk_rows = 48};

/* With a budget that is so many of the layers' experts short of the resident model. */
static voltaic_load_options short_by(const voltaic_model *model, const char *devices, double n_layers)
{
    struct planned resident, offloaded;
    voltaic_load_options load = load_options(devices, modest), all = load;
    all.n_offloaded_layers = ALL;
    OK(try_plan(&resident, model, load, modest));
    OK(try_plan(&offloaded, model, all, modest));
    double layer_bytes = (double)offloaded.stages[0].host_bytes / LLAMA_LAYERS;
    load.budget_bytes = RESERVE + device_bytes(resident.stages) - (uint64_t)(n_layers * layer_bytes);
    return load;
}

CASE(ON_HOST, a_mixture_that_does_not_fit_offloads_a_few_layers_and_fills_its_budget)
{
    voltaic_model *model = deep_llama();
    struct planned planned;
    OK(try_plan(&planned, model, short_by(model, "CPU", 0), modest));
    assert_int_equal(planned.n_offloaded, 0);
    assert_string_equal(planned.log, "");

    static const struct {
        double n_short;
        int least, most;
    } cases[] = {{0.1, 3, 3}, {2.2, 5, 6}, {6, LLAMA_LAYERS, LLAMA_LAYERS}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        voltaic_load_options load = short_by(model, "CPU", cases[i].n_short);
        OK(try_plan(&planned, model, load, modest));
        assert_in_range(planned.n_offloaded, cases[i].least, cases[i].most);
        assert_in_range(load.budget_bytes - RESERVE - device_bytes(planned.stages), 0,
                        frame_bytes(planned.stages) - 1);
        expect_phrase(planned.log,
                      text_of("does not fit, so the experts of %d of 9 layers take", planned.n_offloaded));
        assert_null(strstr(planned.log, "expect about"));

        load.n_offloaded_layers = 0;
        REFUSED(try_plan(&planned, model, load, modest), VOLTAIC_ERROR_MEMORY, "budget");
    }
    REFUSED(try_plan(&planned, model, short_by(model, "CPU", 8), modest), VOLTAIC_ERROR_MEMORY, "budget");
    voltaic_model_close(model);
}

CASE(ON_HOST, cards_come_before_offloading_and_one_that_is_full_is_left_out)
{
    voltaic_model *model = deep_llama();
    struct simulated_provider provider = simulate_cards(2, false);
    model->provider = &provider.base;
    voltaic_load_options load = short_by(model, "CUDA0", 1);
    load.devices = NULL;
    struct planned planned;
    OK(try_plan(&planned, model, load, modest));
    assert_true(planned.n_stages == 2 && planned.n_offloaded == 0);

    load.n_offloaded_layers = ALL; /* one card would do, but two cache every expert */
    OK(try_plan(&planned, model, load, modest));
    assert_int_equal(planned.n_stages, 2);
    expect_phrase(planned.log, "54 of those 54 are cached");

    load.n_offloaded_layers = -1;
    provider.free_bytes[1] = MIB;
    OK(try_plan(&planned, model, load, modest));
    assert_true(planned.n_stages == 1 && planned.n_offloaded > 0);

    load.split = (float[]){1};
    load.n_split = 1;
    OK(try_plan(&planned, model, load, modest));
    assert_true(planned.n_offloaded > 0);

    struct setup sized = modest;
    sized.expert_cache_bytes = 2 * LLAMA_EXPERTS * frame_bytes(planned.stages);
    load = short_by(model, "CUDA0", 2.2);
    OK(try_plan(&planned, model, load, sized));
    assert_int_equal(planned.n_offloaded, 5);
    voltaic_model_close(model);
}

CASE(ON_HOST, a_mixture_is_offloaded_rather_than_left_with_a_tiny_context)
{
    voltaic_model *model = deep_llama();
    voltaic_load_options load = short_by(model, "CPU", 0);
    struct setup unsized = {.chunk_rows = modest.chunk_rows};
    struct planned planned;
    OK(try_plan(&planned, model, load, unsized));
    assert_true(planned.n_offloaded > 0 && planned.stages[0].n_context > modest.n_context);
    load.n_offloaded_layers = 0;
    OK(try_plan(&planned, model, load, unsized));
    assert_int_equal(planned.stages[0].n_context, modest.n_context);
    load.budget_bytes = RESERVE;
    REFUSED(try_plan(&planned, model, load, unsized), VOLTAIC_ERROR_MEMORY,
            "more offloaded layers (`n_offloaded_layers`)");
    voltaic_model_close(model);
}

CASE(ON_CPU, stages_on_one_device_share_what_is_left_for_their_expert_caches)
{
    voltaic_model *model = deep_llama();
    struct setup setup = modest;
    setup.n_stages = 3;
    setup.n_offloaded = ALL;
    struct planned planned;
    voltaic_load_options load = load_options(device, setup);
    OK(try_plan(&planned, model, load, setup));
    load.budget_bytes = RESERVE - 9 * frame_bytes(planned.stages);
    for (int s = 0; s < 3; s++)
        load.budget_bytes += device_bytes(&planned.stages[s]);
    OK(try_plan(&planned, model, load, setup));
    for (int s = 0; s < 3; s++)
        assert_int_equal(planned.stages[s].n_expert_slots, 3 * LLAMA_EXPERTS - 3);

    voltaic_context_options options = context_options(setup);
    struct session session = {.model = model};
    OK(voltaic_model_load(model, &load, &options, &error));
    restart(&session, setup);
    run_one(&session, fixture_tokens(48), 48, greedy(1));
    assert_int_equal(counted(&session, "expert_evictions"), 9);
    stop(&session);
}

CASE(ON_HOST, an_expert_cache_that_takes_what_is_left_keeps_the_context_to_32768)
{
    struct edit *edit = edit_fixture(LLAMA_MOE->name);
    set_integer(edit, "llama.context_length", 100000);
    voltaic_model *model = edited(edit);
    struct planned planned;
    struct setup setup = {.n_offloaded = 1};
    OK(try_plan(&planned, model, load_options("CPU", setup), setup));
    assert_int_equal(planned.stages[0].n_context, 32768);
    assert_int_equal(planned.stages[0].n_expert_slots, LLAMA_EXPERTS);
    setup.expert_cache_bytes = MIB;
    OK(try_plan(&planned, model, load_options("CPU", setup), setup));
    assert_int_equal(planned.stages[0].n_context, 100000);
    voltaic_model_close(model);
}

static size_t host_room;

static size_t small_host(void)
{
    return host_room;
}

CASE(ON_HOST, a_small_host_takes_fewer_layers_or_is_refused_before_the_load)
{
    voltaic_model *model = deep_llama();
    struct simulated_provider provider = simulate_cards(1, false);
    model->provider = &provider.base;
    voltaic_load_options load = short_by(model, "CUDA0", 3.2);
    struct planned roomy, tight;
    OK(try_plan(&roomy, model, load, modest));

    provider.base.host_free_bytes = small_host;
    host_room = (1 << 30) + load.budget_bytes - RESERVE + roomy.stages[0].host_bytes * 9 / 10;
    OK(try_plan(&tight, model, load, modest));
    assert_int_equal(tight.n_offloaded, roomy.n_offloaded - 1);

    host_room = 1 << 30;
    voltaic_context_options options = context_options(modest);
    provider.link_bytes[0] = 0;
    REFUSED(voltaic_model_load(model, &load, &options, &error), VOLTAIC_ERROR_MEMORY,
            "the host has 1024 MiB free");
    assert_int_equal(provider.link_bytes[0], 0);
    voltaic_model_close(model);
}

CASE(ON_HOST, a_slow_link_is_told_with_the_speed_to_expect_and_the_cards_that_would_do)
{
    voltaic_model *model = deep_llama();
    struct simulated_provider provider = simulate_cards(1, false);
    model->provider = &provider.base;
    voltaic_load_options load = short_by(model, "CUDA0", 1);
    provider.bytes_per_second = 0.02e9;
    struct planned planned;
    OK(try_plan(&planned, model, load, modest));
    expect_phrase(planned.log, "2 cards like CUDA0 would hold the whole model");

    char *rest;
    double rate = 1e9 * strtod(strstr(planned.log, "link of ") + strlen("link of "), &rest);
    double speed = strtod(rest + strlen(" GB/s, expect about "), NULL);
    const voltaic_stage_info *stage = planned.stages;
    double n_missing = stage->n_offloaded_layers * LLAMA_EXPERTS - stage->n_expert_slots;
    double token_bytes = n_missing * LLAMA_USED / LLAMA_EXPERTS * (double)stage->host_bytes /
                         (stage->n_offloaded_layers * LLAMA_EXPERTS);
    assert_true(rate > 0 && rate <= provider.bytes_per_second);
    assert_float_equal(speed * token_bytes / rate, 1, 0.06); /* the rate has two digits */
    voltaic_model_close(model);
}

CASE(ON_HOST, the_cpu_has_no_link_that_a_busy_host_could_make_slow)
{
    struct device *cpu;
    struct error err;
    double rate;
    assert_int_equal(cpu_open(&cpu, 1, &err), STATUS_OK);
    assert_int_equal(time_link(cpu, true, &rate, &err), STATUS_OK);
    assert_true(rate == INFINITY);
    cpu->api->close(cpu);
}

CASE(ON_HOST, assumed_cards_are_taken_to_have_a_cmps_link)
{
    voltaic_model *model = deep_llama();
    struct setup setup = modest;
    setup.n_offloaded = ALL;
    voltaic_load_options load = load_options("CUDA0", setup);
    load.assumed_cards = (uint64_t[]){(uint64_t)16 << 30};
    load.n_assumed_cards = 1;
    struct planned planned;
    OK(try_plan(&planned, model, load, setup));
    assert_null(strstr(planned.log, "expect about")); /* its pool holds every expert */

    setup.expert_cache_bytes = 2 * LLAMA_EXPERTS * frame_bytes(planned.stages);
    OK(try_plan(&planned, model, load, setup));
    expect_phrase(planned.log, "with a CMP 100-210's link of 0.2 GB/s, expect about");
    expect_phrase(planned.log, "1 card like CUDA0 would hold the whole model");
    voltaic_model_close(model);
}

CASE(ON_HOST, flags_for_experts_that_can_do_nothing_say_so)
{
    struct planned planned;
    voltaic_model *model = open_fixture(LLAMA);
    struct setup setup = {.n_offloaded = ALL};
    OK(try_plan(&planned, model, load_options("CPU", setup), setup));
    expect_phrase(planned.log, "has no experts");
    voltaic_model_close(model);

    model = open_fixture(LLAMA_MOE);
    setup = (struct setup){.expert_cache_bytes = MIB};
    OK(try_plan(&planned, model, load_options("CPU", setup), setup));
    expect_phrase(planned.log, "there is no pool");
    setup.n_offloaded = -2;
    REFUSED(try_plan(&planned, model, load_options("CPU", setup), setup), VOLTAIC_ERROR_ARGUMENT,
            "`n_offloaded_layers`");
    voltaic_model_close(model);
}
