/* The public boundary: devices, options, sized structs and calls out of turn. */
#include "tests/support/edit.h"
#include "tests/support/session.h"

#include <math.h>

struct log {
    char text[2048];
    voltaic_stage_info stage; /* the last */
};

static void add_warning(void *user, int32_t level, const char *line)
{
    struct log *log = user;
    if (level != VOLTAIC_LOG_WARNING)
        return;
    snprintf(log->text + strlen(log->text), sizeof log->text - strlen(log->text), "%s\n", line);
}

static void note_stage(void *user, const voltaic_stage_info *stage)
{
    ((struct log *)user)->stage = *stage;
}

static voltaic_status plan_with(voltaic_load_options load, voltaic_context_options options, struct log *log)
{
    voltaic_model *model = open_fixture(QWEN35);
    *log = (struct log){0};
    load.log = add_warning;
    load.user = log;
    voltaic_status status = voltaic_model_plan(model, &load, &options, note_stage, log, &error);
    voltaic_model_close(model);
    return status;
}

static voltaic_status plan_on(const char *devices, struct setup setup, struct log *log)
{
    return plan_with(load_options(devices, setup), context_options(setup), log);
}

CASE(ON_HOST, without_a_card_the_cpu_is_chosen_aloud_and_a_named_card_names_the_driver)
{
    if (has_card())
        skip();
    struct log log;
    OK(plan_on(NULL, (struct setup){0}, &log));
    assert_string_equal(log.stage.device, "CPU");
    expect_phrase(log.text, "running on the CPU");
    expect_phrase(log.text, "branch 525 to 580");

    int32_t n_cards = -1;
    voltaic_card_info card = {.size = sizeof card};
    REFUSED(plan_on("CUDA0", (struct setup){0}, &log), VOLTAIC_ERROR_DEVICE, "branch 525 to 580");
    REFUSED(voltaic_card_count(&n_cards, &error), VOLTAIC_ERROR_DEVICE, "branch 525 to 580");
    REFUSED(voltaic_card_describe(0, &card, &error), VOLTAIC_ERROR_DEVICE, "branch 525 to 580");
    assert_int_equal(n_cards, 0);
}

CASE(ON_CARD, one_card_is_chosen_and_a_missing_one_is_refused)
{
    struct log log;
    OK(plan_on(NULL, (struct setup){0}, &log));
    assert_true(is_card(log.stage.device));
    assert_int_equal(log.stage.n_layers, 4);
    assert_string_equal(log.text, "");
    REFUSED(plan_on("CUDA999", (struct setup){0}, &log), VOLTAIC_ERROR_DEVICE, "there is no CUDA999");
    REFUSED(plan_on("CUDA0,CPU", (struct setup){0}, &log), VOLTAIC_ERROR_UNSUPPORTED, "not on both");

    voltaic_card_info card = {.size = sizeof card};
    OK(voltaic_card_describe(0, &card, &error));
    assert_string_equal(card.name, device);
    assert_in_range(card.free_bytes, 1, card.total_bytes);
    assert_true(card.compute_capability >= 70);
}

CASE(ON_HOST, a_context_past_the_models_gets_a_warning)
{
    struct log log;
    OK(plan_on(device, (struct setup){.n_context = 512}, &log));
    assert_string_equal(log.text, "");
    OK(plan_on(device, (struct setup){.n_context = 513}, &log));
    expect_phrase(log.text, "513 tokens is more than the 512");
}

CASE(ON_HOST, bad_devices_and_splits_are_refused)
{
    struct log log;
    static const char *const names[] = {"", "GPU0", "CUDA", "CUDA-1", "CUDA0x", "CPU,", "CUDA99999999999"};
    for (size_t i = 0; i < COUNT(names); i++)
        REFUSED(plan_on(names[i], (struct setup){0}, &log), VOLTAIC_ERROR_ARGUMENT, "there is no device");
    OK(plan_on(device, (struct setup){.n_stages = 16}, &log));
    REFUSED(plan_on(device, (struct setup){.n_stages = 17}, &log), VOLTAIC_ERROR_LIMIT, "16 devices");

    voltaic_load_options load = load_options(device, (struct setup){.n_stages = 2});
    voltaic_context_options options = context_options((struct setup){0});
    float split[] = {1, 3, 0};
    load.split = split;
    load.n_split = 3;
    REFUSED(plan_with(load, options, &log), VOLTAIC_ERROR_ARGUMENT, "3 shares, but `devices` makes 2");
    load.n_split = 2;
    OK(plan_with(load, options, &log));
    assert_int_equal(log.stage.n_layers, 3);
    split[0] = split[1] = 0;
    REFUSED(plan_with(load, options, &log), VOLTAIC_ERROR_ARGUMENT, "every share");
    split[0] = NAN;
    REFUSED(plan_with(load, options, &log), VOLTAIC_ERROR_ARGUMENT, "a share");
}

CASE(ON_HOST, the_planner_takes_more_cards_for_a_min_context_or_refuses_it)
{
    /* One card holds the cache of about 780,000 tokens, and the two about 1,170,000. */
    const uint64_t cards[] = {(uint64_t)2 << 30, (uint64_t)2 << 30};
    voltaic_model *model = open_fixture(LLAMA);
    voltaic_load_options load = load_options(NULL, (struct setup){0});
    load.assumed_cards = cards;
    load.n_assumed_cards = COUNT(cards);
    voltaic_context_options options = context_options((struct setup){0});
    struct log log = {0};
    OK(voltaic_model_plan(model, &load, &options, note_stage, &log, &error));
    assert_string_equal(log.stage.device, "CUDA0");

    options.min_context = 1000000;
    OK(voltaic_model_plan(model, &load, &options, note_stage, &log, &error));
    assert_string_equal(log.stage.device, "CUDA1");
    assert_true(log.stage.n_context >= options.min_context);
    options.min_context = 2000000;
    REFUSED(voltaic_model_plan(model, &load, &options, NULL, NULL, &error), VOLTAIC_ERROR_MEMORY,
            "a context of 2000000 tokens needs");
    voltaic_model_close(model);
}

/* The limit on a step's rows is what keeps every launch below 65,535 of them. */
CASE(ON_HOST, bad_context_options_are_refused)
{
    static const struct {
        struct setup setup;
        const char *phrase;
    } cases[] = {
        {{.n_context = -1}, "n_context"},
        {{.chunk_rows = 16385}, "from 0 to 16384"},
        {{.n_parallel = 4097}, "from 1 to 4096"},
        {{.cache_type = "q5_0"}, "f16, q8_0 or q4_0, not \"q5_0\""},
        {{.selectors = "graph=on"}, "no selector \"graph\""},
        {{.selectors = "graphs"}, "takes on|off"},
        {{.selectors = "graphs=on,route=scenic"}, "takes auto|dp4a|tensor, not \"scenic\""},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct log log;
        REFUSED(plan_on(device, cases[i].setup, &log), VOLTAIC_ERROR_ARGUMENT, cases[i].phrase);
    }
}

#define EXPECT_BAD_OPTION(field, value, phrase)                                                              \
    do {                                                                                                     \
        voltaic_request_options options = greedy(1);                                                         \
        options.field = value;                                                                               \
        REFUSED(voltaic_submit(session.context, tokens, 2, &options, &request, &error),                      \
                VOLTAIC_ERROR_ARGUMENT, phrase);                                                             \
    } while (0)

CASE(ON_HOST, bad_requests_are_refused_and_leave_nothing_queued)
{
    struct session session = START(QWEN2, device, 0);
    voltaic_token tokens[] = {0, 300, 301, -1};
    voltaic_request request;
    EXPECT_BAD_OPTION(max_tokens, -2, "max_tokens");
    EXPECT_BAD_OPTION(repeat_last_n, -2, "repeat_last_n");
    EXPECT_BAD_OPTION(repeat_penalty, 0, "repeat_penalty");
    EXPECT_BAD_OPTION(temperature, NAN, "temperature");
    EXPECT_BAD_OPTION(min_p, 2, "min_p");
    EXPECT_BAD_OPTION(pooling, VOLTAIC_POOL_MEAN, "pooling needs");
    EXPECT_BAD_OPTION(pooling, 5, "from -1 to 4");
    EXPECT_BAD_OPTION(keep, 3, "from 0 to 2");
    EXPECT_BAD_OPTION(n_alternatives, 21, "from 0 to 20");
    EXPECT_BAD_OPTION(n_stops, 1, "stops is NULL");
    EXPECT_BAD_OPTION(size, 0, "defaults function");
    REFUSED(voltaic_submit(session.context, tokens, 3, NULL, &request, &error), VOLTAIC_ERROR_ARGUMENT,
            "is 301");
    REFUSED(voltaic_submit(session.context, tokens + 3, 1, NULL, &request, &error), VOLTAIC_ERROR_ARGUMENT,
            "is -1");
    REFUSED(voltaic_submit(session.context, NULL, 1, NULL, &request, &error), VOLTAIC_ERROR_ARGUMENT, "NULL");
    REFUSED(voltaic_logits(session.context, tokens, 1, 2, &(float){0}, 1, &error), VOLTAIC_ERROR_ARGUMENT,
            "2 rows");
    REFUSED(voltaic_logits(session.context, tokens, 2, 2, &(float){0}, 1, &error), VOLTAIC_ERROR_ARGUMENT,
            "needs 602 floats");
    assert_int_equal(advance(&session, NULL, 0), VOLTAIC_EVENT_IDLE);
    stop(&session);
}

static int32_t try_to_reenter(void *context, const voltaic_event *event)
{
    const voltaic_token *tokens = fixture_tokens(2);
    REFUSED(voltaic_submit(context, tokens, 2, NULL, &(voltaic_request){0}, &error), VOLTAIC_ERROR_ARGUMENT,
            "callback");
    REFUSED(voltaic_poll(context, &(voltaic_event){.size = sizeof *event}, &error), VOLTAIC_ERROR_ARGUMENT,
            "callback");
    REFUSED(voltaic_score(context, tokens, 2, &(float){0}, 1, &error), VOLTAIC_ERROR_ARGUMENT, "callback");
    assert_true(event->kind != VOLTAIC_EVENT_DONE || event->n_generated == 5);
    return 0;
}

CASE(ON_HOST, a_callback_cannot_run_requests_and_a_result_needs_its_room)
{
    struct session session = START(QWEN2, device, 0);
    voltaic_request_options options = greedy(5);
    OK(voltaic_generate(session.context, "x", 1, 0, &options, try_to_reenter, session.context, &error));
    REFUSED(voltaic_score(session.context, fixture_tokens(3), 3, &(float){0}, 1, &error),
            VOLTAIC_ERROR_ARGUMENT, "needs 2 floats");

    voltaic_model *model = session.model;
    voltaic_context *context = session.context;
    REFUSED(voltaic_model_open(&model, NULL, &error), VOLTAIC_ERROR_ARGUMENT, "NULL");
    REFUSED(voltaic_context_open(&context, NULL, NULL, &error), VOLTAIC_ERROR_ARGUMENT, "NULL");
    assert_true(!model && !context);
    stop(&session);
}

CASE(ON_HOST, calls_out_of_turn_are_refused)
{
    voltaic_model *model = open_fixture(QWEN2);
    voltaic_context *context;
    REFUSED(voltaic_context_open(&context, model, NULL, &error), VOLTAIC_ERROR_ARGUMENT, "not loaded");
    struct session session = start(model, device, (struct setup){0});
    REFUSED(voltaic_model_load(model, NULL, NULL, &error), VOLTAIC_ERROR_ARGUMENT, "loaded already");

    const voltaic_token *tokens = fixture_tokens(2);
    struct outcome *outcome = temporary(sizeof *outcome);
    submit(&session, outcome, tokens, 2, greedy(3));
    REFUSED(voltaic_score(session.context, tokens, 2, &(float){0}, 1, &error), VOLTAIC_ERROR_ARGUMENT,
            "unfinished");
    REFUSED(voltaic_poll(session.context, &(voltaic_event){0}, &error), VOLTAIC_ERROR_ARGUMENT, "sizeof");
    run_all(&session, outcome, 1);
    assert_int_equal(outcome->n_generated, 3);
    stop(&session);
}

CASE(ON_HOST, structs_of_older_and_newer_headers_work)
{
    struct session session = START(QWEN2, device, 0);
    voltaic_model_info older = {.size = offsetof(voltaic_model_info, n_context), .n_context = -7};
    OK(voltaic_model_describe(session.model, &older, &error));
    assert_int_equal(older.n_vocab, QWEN2->n_vocab);
    assert_int_equal(older.n_context, -7);

    const voltaic_token *tokens = fixture_tokens(2);
    voltaic_request_options shorter = greedy(4);
    shorter.size = offsetof(voltaic_request_options, pooling);
    shorter.pooling = VOLTAIC_POOL_MEAN; /* past its end */
    assert_int_equal(run_one(&session, tokens, 2, shorter)->n_generated, 4);

    struct {
        voltaic_request_options known;
        int64_t added;
    } newer = {.added = 1};
    voltaic_request request;
    voltaic_request_defaults(&newer.known, sizeof newer);
    OK(voltaic_submit(session.context, tokens, 2, &newer.known, &request, &error));
    newer.added = 1;
    REFUSED(voltaic_submit(session.context, tokens, 2, &newer.known, &request, &error),
            VOLTAIC_ERROR_UNSUPPORTED, "does not know");
    stop(&session);
}

CASE(ON_BOTH, a_model_without_a_tokenizer_runs_on_ids)
{
    struct edit *edit = edit_fixture("qwen2");
    drop_keys(edit, "tokenizer.");
    struct session session = start(edited(edit), device, (struct setup){0});
    const struct outcome *outcome = run_one(&session, fixture_tokens(3), 3, sampled(9, 1));
    assert_int_equal(outcome->n_generated, 9);
    assert_int_equal(outcome->n_text_bytes, 0);
    REFUSED(voltaic_generate(session.context, "x", 1, 0, NULL, NULL, NULL, &error), VOLTAIC_ERROR_UNSUPPORTED,
            "no tokenizer");
    stop(&session);
}
