#include "tests/support/session.h"

voltaic_load_options load_options(const char *device, struct setup setup)
{
    voltaic_load_options load;
    voltaic_load_defaults(&load, sizeof load);
    load.devices = device;
    for (int s = 1; s < setup.n_stages; s++)
        load.devices = text_of("%s,%s", load.devices, device);
    load.selectors = setup.selectors;
    load.split = setup.split;
    load.n_split = setup.split ? setup.n_stages : 0;
    load.n_threads = 2;
    load.mtp_path = setup.mtp_path;
    if (setup.n_offloaded)
        load.n_offloaded_layers = setup.n_offloaded;
    return load;
}

voltaic_context_options context_options(struct setup setup)
{
    voltaic_context_options options;
    voltaic_context_defaults(&options, sizeof options);
    options.n_context = setup.n_context;
    options.chunk_rows = setup.chunk_rows;
    options.n_parallel = setup.n_parallel ? setup.n_parallel : options.n_parallel;
    options.selectors = text_of("route=%s,prefix-reuse=%s,%s", case_route, setup.reuses ? "on" : "off",
                                setup.selectors ? setup.selectors : "");
    if (setup.n_prefixes)
        options.n_prefixes = setup.n_prefixes < 0 ? 0 : setup.n_prefixes;
    options.drafters = setup.drafters;
    options.draft_depth = setup.draft_depth;
    options.expert_pool_bytes = setup.expert_cache_bytes;
    options.key_type = options.value_type = setup.cache_type;
    return options;
}

struct session start(voltaic_model *model, const char *device, struct setup setup)
{
    voltaic_load_options load = load_options(device, setup);
    voltaic_context_options options = context_options(setup);
    voltaic_model_info info = {.size = sizeof info};
    OK(voltaic_model_describe(model, &info, &error));
    OK(voltaic_model_load(model, &load, &options, &error));
    struct session session = {.model = model, .n_vocab = info.n_vocab};
    restart(&session, setup);

    voltaic_context_info context = {.size = sizeof context};
    OK(voltaic_context_describe(session.context, &context, &error));
    assert_string_equal(context.route, is_card(device) ? case_route : "cpu");
    assert_int_equal(context.n_stages, setup.n_stages ? setup.n_stages : 1);
    return session;
}

void restart(struct session *session, struct setup setup)
{
    voltaic_context_options options = context_options(setup);
    voltaic_context_close(session->context);
    OK(voltaic_context_open(&session->context, session->model, &options, &error));
}

void stop(struct session *session)
{
    voltaic_context_close(session->context);
    voltaic_model_close(session->model);
}

/* Filled with NaN, so that a value that was never written fails. */
static float *unwritten(size_t n_floats)
{
    return memset(temporary(n_floats * sizeof(float)), 0xff, n_floats * sizeof(float));
}

float *score(const struct session *session, const voltaic_token *tokens, size_t n_tokens)
{
    float *logprobs = unwritten(n_tokens - 1);
    OK(voltaic_score(session->context, tokens, n_tokens, logprobs, n_tokens - 1, &error));
    return logprobs;
}

float *last_logits(const struct session *session, const voltaic_token *tokens, size_t n_tokens, size_t n_rows)
{
    float *logits = unwritten(n_rows * session->n_vocab);
    OK(voltaic_logits(session->context, tokens, n_tokens, n_rows, logits, n_rows * session->n_vocab, &error));
    return logits;
}

voltaic_request_options sampled(int32_t max_tokens, uint64_t seed)
{
    voltaic_request_options options;
    voltaic_request_defaults(&options, sizeof options);
    options.max_tokens = max_tokens;
    options.seed = seed;
    options.ignore_eos = 1;
    return options;
}

voltaic_request_options greedy(int32_t max_tokens)
{
    voltaic_request_options options = sampled(max_tokens, 0);
    options.temperature = 0;
    return options;
}

voltaic_request_options keeping(void)
{
    voltaic_request_options options = sampled(0, 0);
    options.keep = VOLTAIC_KEEP_PROMPT;
    return options;
}

void submit(const struct session *session, struct outcome *outcome, const voltaic_token *prompt,
            size_t n_prompt, voltaic_request_options options)
{
    memset(outcome, 0, sizeof *outcome);
    OK(voltaic_submit(session->context, prompt, n_prompt, &options, &outcome->request, &error));
}

static void note_event(struct outcome *outcome, const voltaic_event *event)
{
    assert_int_equal(outcome->finish, VOLTAIC_FINISH_NONE);
    assert_true(outcome->n_scores < MAX_OUTCOME_TOKENS && outcome->n_generated < MAX_OUTCOME_TOKENS);
    if (event->n_alternatives) {
        voltaic_alternative *noted = outcome->alternatives[outcome->n_scores + outcome->n_generated];
        noted[0] = event->alternatives[0];
        noted[1] = event->alternatives[event->n_alternatives - 1];
    }
    if (event->kind == VOLTAIC_EVENT_KEPT) {
        assert_false(outcome->is_kept);
        outcome->is_kept = true;
    } else if (event->kind == VOLTAIC_EVENT_SCORE) {
        outcome->scores[outcome->n_scores++] = event->logprob;
        assert_int_equal(event->position, outcome->n_scores);
    } else if (event->kind == VOLTAIC_EVENT_TOKEN) {
        assert_int_equal(event->position, event->n_prompt + outcome->n_generated);
        outcome->tokens[outcome->n_generated] = event->token;
        outcome->logprobs[outcome->n_generated++] = event->logprob;
    }
    assert_int_equal(event->n_generated, outcome->n_generated);
    assert_int_equal(event->finish != VOLTAIC_FINISH_NONE, event->kind == VOLTAIC_EVENT_DONE);
    assert_int_equal(event->finish == VOLTAIC_FINISH_FAILURE, event->failure != NULL);
    assert_true(outcome->n_text_bytes + event->n_text_bytes < sizeof outcome->text);

    memcpy(outcome->text + outcome->n_text_bytes, event->text, event->n_text_bytes);
    outcome->n_text_bytes += event->n_text_bytes;
    outcome->finish = event->finish;
    outcome->n_prompt = event->n_prompt;
    outcome->n_cached = event->n_cached;
    outcome->n_rounds = event->n_rounds;
    outcome->n_accepted_drafts = event->n_accepted_drafts;
    if (event->failure)
        outcome->failure = *event->failure;
}

int32_t advance(const struct session *session, struct outcome *outcomes, size_t n_outcomes)
{
    voltaic_event event = {.size = sizeof event};
    OK(voltaic_poll(session->context, &event, &error));
    int n_owners = 0;
    for (size_t i = 0; i < n_outcomes && event.kind != VOLTAIC_EVENT_IDLE; i++) {
        if (outcomes[i].request == event.request) {
            note_event(&outcomes[i], &event);
            n_owners++;
        }
    }
    assert_int_equal(n_owners, event.kind != VOLTAIC_EVENT_IDLE);
    return event.kind;
}

void run_all(const struct session *session, struct outcome *outcomes, size_t n_outcomes)
{
    while (advance(session, outcomes, n_outcomes) != VOLTAIC_EVENT_IDLE)
        continue;
    for (size_t i = 0; i < n_outcomes; i++)
        assert_int_not_equal(outcomes[i].finish, VOLTAIC_FINISH_NONE);
}

struct outcome *run_one(const struct session *session, const voltaic_token *prompt, size_t n_prompt,
                        voltaic_request_options options)
{
    struct outcome *outcome = temporary(sizeof *outcome);
    submit(session, outcome, prompt, n_prompt, options);
    run_all(session, outcome, 1);
    return outcome;
}

void expect_same_outcome(const struct outcome *got, const struct outcome *want)
{
    assert_string_equal(got->failure.message, "");
    assert_true(want->n_generated + want->n_scores > 0);
    assert_int_equal(got->finish, want->finish);
    assert_int_equal(got->n_generated, want->n_generated);
    assert_int_equal(got->n_scores, want->n_scores);
    assert_memory_equal(got->tokens, want->tokens, want->n_generated * sizeof *want->tokens);
    assert_memory_equal(got->logprobs, want->logprobs, want->n_generated * sizeof(float));
    assert_memory_equal(got->scores, want->scores, want->n_scores * sizeof(float));
}

void expect_consistent(const struct fixture *fixture, const char *device, const struct session *judge,
                       const voltaic_token *prompt, const struct outcome *outcome)
{
    assert_string_equal(outcome->failure.message, "");
    size_t n_tokens = outcome->n_prompt + outcome->n_generated;
    voltaic_token *tokens = temporary(n_tokens * sizeof *tokens);
    memcpy(tokens, prompt, outcome->n_prompt * sizeof *tokens);
    memcpy(tokens + outcome->n_prompt, outcome->tokens, outcome->n_generated * sizeof *tokens);
    const float *want = score(judge, tokens, n_tokens);
    if (outcome->n_generated)
        expect_logprobs(fixture, device, outcome->logprobs, want + outcome->n_prompt - 1,
                        outcome->n_generated);
    if (outcome->n_scores)
        expect_logprobs(fixture, device, outcome->scores, want, outcome->n_prompt - 1);
}

struct search {
    int64_t section;
    const char *name;
    int n_found;
    uint64_t count;
};

static void match_line(void *user, const voltaic_report_line *line)
{
    struct search *search = user;
    if (line->section == search->section && strcmp(line->name, search->name) == 0) {
        search->n_found++;
        search->count = line->count;
    }
}

uint64_t reported(const struct session *session, int64_t section, const char *name)
{
    struct search search = {.section = section, .name = name};
    OK(voltaic_context_report(session->context, match_line, &search, &error));
    assert_int_equal(search.n_found, 1);
    return search.count;
}
