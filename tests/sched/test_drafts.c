/* Drafts change no bit of a reply, whoever makes them and however wrong they are. */
#include "engine/runtime/context.h"
#include "sched/scheduler_internal.h"
#include "tests/support/mtp.h"
#include "tests/support/session.h"

/* ---- A drafter that takes lookup's place, and recites a text with mistakes at chosen places ---- */

static struct script {
    const voltaic_token *text; /* NULL: the real lookup */
    int32_t n_tokens;
    uint64_t mistakes; /* a bit for each position, modulo 64 */
} script;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
float __real_lookup_update(struct lookup *lookup, const int32_t *tokens, int32_t n_tokens, int32_t n_prompt);
void __real_lookup_drafts(const struct lookup *lookup, const int32_t *tokens, int32_t *drafts,
                          int32_t n_drafts);

float __wrap_lookup_update(struct lookup *lookup, const int32_t *tokens, int32_t n_tokens, int32_t n_prompt)
{
    float chance = __real_lookup_update(lookup, tokens, n_tokens, n_prompt);
    return script.text ? 1 : chance;
}

void __wrap_lookup_drafts(const struct lookup *lookup, const int32_t *tokens, int32_t *drafts,
                          int32_t n_drafts)
{
    if (!script.text)
        __real_lookup_drafts(lookup, tokens, drafts, n_drafts);
    for (int32_t i = 0, position = lookup->n_seen; script.text && i < n_drafts; i++, position++) {
        voltaic_token right = position < script.n_tokens ? script.text[position] : 0;
        drafts[i] = script.mistakes >> position % 64 & 1 ? (right + 1) % 300 : right;
    }
}
/* NOLINTEND(bugprone-reserved-identifier) */

static voltaic_token *with_reply(const voltaic_token *prompt, const struct outcome *outcome, int32_t n_more)
{
    voltaic_token *text = fixture_tokens(outcome->n_prompt + outcome->n_generated + n_more);
    memcpy(text, prompt, outcome->n_prompt * sizeof *text);
    memcpy(text + outcome->n_prompt, outcome->tokens, outcome->n_generated * sizeof *text);
    return text;
}

/* The script is `reply`, which may be longer than what the options allow. */
static const struct outcome *run_scripted(const struct session *session, const voltaic_token *prompt,
                                          const struct outcome *reply, voltaic_request_options options,
                                          uint64_t mistakes)
{
    script = (struct script){with_reply(prompt, reply, 0), reply->n_prompt + reply->n_generated, mistakes};
    const struct outcome *outcome = run_one(session, prompt, reply->n_prompt, options);
    script.text = NULL;
    return outcome;
}

/* ---- The same reply ---- */

static voltaic_request_options penalized(int32_t max_tokens, uint64_t seed)
{
    voltaic_request_options options = sampled(max_tokens, seed);
    options.repeat_last_n = 5;
    options.repeat_penalty = 1.5F;
    options.frequency_penalty = 1;
    options.n_alternatives = 3;
    return options;
}

static void expect_same_reply(const struct outcome *got, const struct outcome *want)
{
    expect_same_outcome(got, want);
    assert_int_equal(got->n_cached, want->n_cached);
    assert_string_equal(got->text, want->text);
    assert_memory_equal(got->alternatives, want->alternatives, sizeof want->alternatives);
}

/* The accepted drafts at a fixed depth. Running ahead reaches the reply's second token before any lookup. */
static int32_t count_accepted(const struct outcome *reply, struct setup setup, bool has_ngrams,
                              uint64_t mistakes)
{
    bool runs_ahead = setup.n_stages < 2 && !has_ngrams;
    int32_t n_accepted = 0, end = reply->n_prompt + reply->n_generated;
    for (int32_t position = reply->n_prompt + 1 + runs_ahead; position < end; position++)
        for (int32_t i = 0; i < setup.draft_depth && position + 1 < end && !(mistakes >> position % 64 & 1);
             i++, position++)
            n_accepted++;
    return n_accepted;
}

/* The replies cross a page, and leave any window. */
static void try_mistakes(const struct fixture *fixture, const char *device, struct setup setup)
{
    static const uint64_t mistakes[] = {0, UINT64_MAX, 0x8402011090040a31};
    const voltaic_token *prompt = fixture_tokens(50);
    struct session session = start(open_fixture(fixture), device, setup);
    for (int way = 0; way < 2; way++) {
        voltaic_request_options options = way ? penalized(36, 5) : greedy(36);
        struct setup plain = setup;
        plain.drafters = "none";
        restart(&session, plain);
        const struct outcome *want = run_one(&session, prompt, 50, options);
        assert_int_equal(want->n_rounds, 0);
        restart(&session, setup);
        for (size_t i = way ? 0 : COUNT(mistakes) - 1; i < COUNT(mistakes); i++) {
            const struct outcome *got = run_scripted(&session, prompt, want, options, mistakes[i]);
            expect_same_reply(got, want);
            assert_true(got->n_rounds > 0);
            assert_int_equal(got->n_accepted_drafts,
                             count_accepted(want, setup, session.model->config.ngrams.longest, mistakes[i]));
        }
    }
    stop(&session);
}

CASE(ON_BOTH, spoilt_drafts_change_nothing_in_a_hybrid)
{
    try_mistakes(QWEN35MOE, device, (struct setup){.n_stages = 2, .draft_depth = 3});
}

CASE(ON_BOTH | LENGTHY, spoilt_drafts_change_nothing_in_any_model)
{
    static const int32_t depths[] = {7, 1, 3, 7, 2, 5};
    for (int i = 0; i < N_FIXTURES; i++)
        try_mistakes(&fixtures[i], device,
                     (struct setup){.n_stages = i % 2 ? 1 : 3,
                                    .draft_depth = depths[i % COUNT(depths)],
                                    .cache_type = (const char *[]){"f16", "q4_0", "q8_0"}[i % 3]});
    try_mistakes(QWEN35MOE, device, (struct setup){.draft_depth = 7, .n_offloaded = 2});
    try_mistakes(QWEN35, device, (struct setup){.draft_depth = 3, .selectors = "graphs=off,fusion=off"});
    try_mistakes(DEEPSEEK2, device, (struct setup){.draft_depth = 7, .n_offloaded = 3});
    try_mistakes(QWEN4EXP, device, (struct setup){.n_stages = 3, .draft_depth = 5, .n_offloaded = 4});
}

CASE(ON_BOTH | LENGTHY, spoilt_drafts_change_nothing_in_an_outside_model)
{
    for (int i = 0; i < N_OUTSIDE_MODELS; i++)
        try_mistakes(&outside_models[i], device,
                     (struct setup){.n_context = 128, .drafters = "ngram-mod", .draft_depth = 3});
}

CASE(ON_BOTH | HEAVY, undone_rows_leave_a_ring_whole)
{
    const voltaic_token *prompt = fixture_tokens(100);
    struct setup setup = {.n_context = 512, .chunk_rows = 16, .n_prefixes = -1, .drafters = "none"};
    struct session session = start(open_fixture(GEMMA3), device, setup);
    assert_int_equal(session.context->capacity.ring_pages, 2);
    const struct outcome *want = run_one(&session, prompt, 100, sampled(90, 1));
    setup.drafters = NULL;
    restart(&session, setup);
    const struct outcome *got = run_scripted(&session, prompt, want, sampled(90, 1), 0x0421042104210421);
    expect_same_reply(got, want);
    assert_true(got->n_accepted_drafts > 40);
    stop(&session);
}

/* A wrong draft is the token after the right one, whose embedding is NaN here. */
CASE(ON_BOTH, a_rejected_draft_cannot_fail_a_request)
{
    const voltaic_token *prompt = fixture_tokens(10);
    struct session session = START(QWEN35, device, .drafters = "none");
    const struct outcome *want = run_one(&session, prompt, 10, sampled(8, 1));
    stop(&session);

    struct edit *edit = edit_fixture("qwen35");
    size_t n_values;
    floats_of(edit, "token_embd.weight", &n_values)[(size_t)(want->tokens[3] + 1) % 300 * 256] =
        __builtin_nanf("");
    session = start(edited(edit), device, (struct setup){.draft_depth = 7});
    const struct outcome *got = run_scripted(&session, prompt, want, sampled(8, 1), 1 << 13);
    assert_string_equal(got->failure.message, "");
    assert_memory_equal(got->tokens, want->tokens, 8 * sizeof *want->tokens);
    assert_int_equal(got->n_rounds, 2);
    stop(&session);
}

/* ---- Stops, and the prefixes that replies leave ---- */

/* Returns a stop string that first occurs in the reply's token at `index`, or soon after. */
static const char *stop_within(const struct session *session, const struct outcome *reply, int32_t index)
{
    size_t start = 0, length = 0;
    for (int32_t i = 0; i < reply->n_generated; i++, start += length) {
        const char *piece;
        OK(voltaic_token_piece(session->model, reply->tokens[i], 0, &piece, &length, &error));
        const char *stop = text_of("%.*s", (int)length, piece);
        bool is_new = true;
        for (int32_t earlier = 0; earlier < i; earlier++) {
            size_t n_bytes;
            OK(voltaic_token_piece(session->model, reply->tokens[earlier], 0, &piece, &n_bytes, &error));
            is_new &= !memchr(piece, *stop, n_bytes);
        }
        if (i >= index && *stop > ' ' && *stop <= '~' && is_new)
            return stop;
    }
    fail_msg("the reply has no new ASCII token");
    return NULL;
}

/* The device has accepted rows beyond the stop. The next turn must start from the state before them. */
CASE(ON_BOTH | HEAVY, a_stop_in_mid_round_leaves_the_prefix_of_plain_decoding)
{
    const voltaic_token *prompt = fixture_tokens(40);
    struct setup plain = {.reuses = true, .drafters = "none"};
    struct session session = START(QWEN35, device, 0);
    const struct outcome *whole = run_one(&session, prompt, 40, sampled(40, 3));
    stop(&session);
    for (int32_t trial = 0; trial < (SANITIZED ? 2 : 6); trial++) {
        plain.n_stages = trial % 2 ? 3 : 1;
        struct setup drafting = {.n_stages = plain.n_stages, .reuses = true, .draft_depth = 7};
        session = start(open_fixture(QWEN35), device, plain);
        voltaic_request_options options = sampled(40, 3), next = sampled(6, 4);
        options.stops = (const char *[]){stop_within(&session, whole, 2 + 3 * trial)};
        options.n_stops = 1;
        const struct outcome *want = run_one(&session, prompt, 40, options);
        assert_int_equal(want->finish, VOLTAIC_FINISH_STOP);
        int32_t n_second = 40 + want->n_generated + 12;
        const struct outcome *want_next = run_one(&session, with_reply(prompt, want, 12), n_second, next);
        assert_int_equal(want_next->n_cached, 40 + want->n_generated - 1);

        restart(&session, drafting);
        expect_same_reply(run_scripted(&session, prompt, whole, options, 0), want);
        expect_same_reply(run_one(&session, with_reply(prompt, want, 12), n_second, next), want_next);
        stop(&session);
    }
}

/* The rows beyond the stop have overwritten keys that the shortest cuts of the prefix would need. */
CASE(ON_CPU | HEAVY, a_ring_is_not_cut_back_to_keys_that_drafts_overwrote)
{
    enum { N_PROMPT = 150, RING = 128, WINDOW = 40 };
    const voltaic_token *prompt = fixture_tokens(N_PROMPT);
    struct setup setup = {.n_context = 4096, .chunk_rows = 16, .reuses = true, .draft_depth = 7};
    struct session session = start(open_fixture(GEMMA3), device, setup);
    assert_int_equal(session.context->capacity.ring_pages * PAGE_TOKENS, RING);
    voltaic_request_options options = sampled(30, 1);
    options.temperature = 10; /* or the model repeats one token */
    options.top_k = 0;
    options.top_p = 1;
    options.min_p = 0;
    const struct outcome *whole = run_one(&session, prompt, N_PROMPT, options);
    options.stops = (const char *[]){stop_within(&session, whole, 2)};
    options.n_stops = 1;
    for (int32_t margin = 0; margin <= MAX_DRAFTS; margin += MAX_DRAFTS) {
        restart(&session, setup);
        int32_t n_rows = N_PROMPT + run_scripted(&session, prompt, whole, options, 0)->n_generated - 1;
        int32_t cut = n_rows - RING + WINDOW - 1 + margin;
        const struct outcome *got = run_one(&session, prompt, cut + 1, sampled(2, 1));
        assert_int_equal(got->n_cached, margin ? cut : 0);
        restart(&session, setup);
        expect_same_outcome(got, run_one(&session, prompt, cut + 1, sampled(2, 1)));
    }
    stop(&session);
}

/* Of four pages, the prefix has three. The second request stops before it needs another than the fourth. */
CASE(ON_CPU | HEAVY, drafts_evict_no_prefix)
{
    const voltaic_token *first = fixture_tokens(152), *second = fixture_tokens(60) + 5;
    struct setup setup = {.n_context = 192, .n_prefixes = 1, .reuses = true};
    struct session session = start(open_fixture(QWEN35), device, setup);
    voltaic_request_options options = sampled(40, 3);
    options.stops = (const char *[]){stop_within(&session, run_one(&session, second, 52, options), 1)};
    options.n_stops = 1;
    restart(&session, setup);
    run_one(&session, first, 150, greedy(1));
    assert_in_range(run_one(&session, second, 52, options)->n_generated, 2, 10);
    assert_int_equal(run_one(&session, first, 152, greedy(1))->n_cached, 150);
    stop(&session);
}

/* The prefix that a reply leaves has rows in its log, which a file cannot hold. */
CASE(ON_BOTH | HEAVY, a_reply_that_ended_in_a_round_can_be_kept_and_saved)
{
    const voltaic_token *prompt = fixture_tokens(30);
    const char *folder = make_folder(), *path = text_of("%s/state", folder);
    struct setup setup = {.reuses = true, .draft_depth = 7};
    struct session session = START(QWEN35, device, .reuses = true, .drafters = "none");
    const struct outcome *reply = run_one(&session, prompt, 30, sampled(14, 1));
    const voltaic_token *text = with_reply(prompt, reply, 0);
    const struct outcome *want = run_one(&session, text, 44, sampled(6, 2));

    restart(&session, setup);
    run_scripted(&session, prompt, reply, sampled(14, 1), 0);
    const struct outcome *kept = run_one(&session, text, 44, keeping());
    assert_int_equal(kept->n_cached, 42);
    OK(voltaic_state_save(session.context, kept->request, path, &error));
    restart(&session, setup);
    OK(voltaic_state_load(session.context, path, NULL, &error));
    expect_same_reply(run_one(&session, text, 44, sampled(6, 2)), want);
    stop(&session);
    assert_int_equal(remove(path) || remove(folder), 0);
}

/* ---- The MTP block ---- */

static void try_block(const struct fixture *fixture, const char *device, struct setup setup, int n_prompts)
{
    struct setup plain = setup;
    plain.drafters = "none";
    struct session session = start(edited(with_mtp(fixture, MTP_GOOD)), device, setup);
    struct session judge = start(edited(with_mtp(fixture, MTP_GOOD)), device, plain);
    for (int i = 0; i < n_prompts; i++) {
        int32_t n_prompt = 1 + i * 53 % 130;
        const voltaic_token *prompt = fixture_tokens(n_prompt + i) + i;
        voltaic_request_options options = i % 2 ? greedy(24) : penalized(24, i);
        expect_same_reply(run_one(&session, prompt, n_prompt, options),
                          run_one(&judge, prompt, n_prompt, options));
    }
    uint64_t n_accepted = reported(&session, VOLTAIC_REPORT_COUNT, "drafts_accepted");
    assert_in_range(n_accepted, 3 * n_prompts, reported(&session, VOLTAIC_REPORT_COUNT, "drafts_made") - 1);
    stop(&session);
    stop(&judge);
}

CASE(ON_BOTH, a_block_changes_no_reply)
{
    int n_prompts = is_card(device) ? 50 : SANITIZED ? 2 : 6;
    try_block(QWEN35MOE, device, (struct setup){.draft_depth = 3}, n_prompts);
    try_block(QWEN35MOE, device, (struct setup){.n_stages = 3, .draft_depth = 2, .n_offloaded = 2},
              n_prompts);
}

CASE(ON_BOTH | HEAVY, a_block_changes_no_reply_with_several_streams)
{
    int n_prompts = is_card(device) ? 50 : SANITIZED ? 2 : 4;
    try_block(QWEN4EXP, device, (struct setup){.draft_depth = 7}, n_prompts);
    try_block(QWEN4EXP, device, (struct setup){.n_stages = 3, .draft_depth = 2, .n_offloaded = 4}, n_prompts);
}

CASE(ON_BOTH | LENGTHY, a_block_changes_no_reply_in_a_dense_model)
{
    int n_prompts = is_card(device) ? 50 : 4;
    try_block(QWEN35, device, (struct setup){0}, n_prompts);
    try_block(QWEN35, device, (struct setup){.n_stages = 3, .draft_depth = 7, .cache_type = "q8_0"},
              n_prompts);
    try_block(QWEN35, device,
              (struct setup){.n_stages = 2, .chunk_rows = 3, .selectors = "bridge=off", .draft_depth = 7},
              n_prompts);
}

/* Its drafts are the model's tokens only if it has the same noise, penalties, positions and keys. */
CASE(ON_BOTH, a_block_that_is_the_model_itself_is_always_accepted)
{
    for (int n_stages = 1; n_stages <= 2; n_stages++) {
        struct session session =
            start(edited(with_mtp(QWEN35, MTP_ITSELF)), device,
                  (struct setup){n_stages, .n_parallel = 2, .drafters = "draft-mtp", .draft_depth = 3});
        struct outcome *outcomes = temporary(2 * sizeof *outcomes);
        for (int n_requests = 1; n_requests <= 2; n_requests++) {
            for (int i = 0; i < n_requests; i++) {
                voltaic_request_options options = penalized(41, i);
                options.temperature = 1.5F;
                submit(&session, &outcomes[i], fixture_tokens(50) + i, 40, options);
            }
            run_all(&session, outcomes, n_requests);
        }
        uint64_t n_made = reported(&session, VOLTAIC_REPORT_COUNT, "drafts_made");
        assert_true(n_made >= 3 * 27);
        assert_int_equal(reported(&session, VOLTAIC_REPORT_COUNT, "drafts_accepted"), n_made);
        stop(&session);
    }
}

/* ---- Depth ---- */

static uint64_t count_of(const struct session *session, const char *name)
{
    return reported(session, VOLTAIC_REPORT_COUNT, name);
}

/* A test model's block costs as much as its layers, so these give it a real model's price. */
static struct session start_cheap_block(enum mtp_kind kind, int32_t n_parallel)
{
    struct session session = start(edited(with_mtp(QWEN35MOE, kind)), "CPU",
                                   (struct setup){.n_parallel = n_parallel, .drafters = "draft-mtp"});
    struct drafters *drafters = &session.context->scheduler->drafting.drafters;
    drafters->draft_cost = drafters->row_cost = 0.1F;
    return session;
}

CASE(ON_CPU | HEAVY, depth_rises_with_acceptance_and_falls_to_none_without)
{
    struct session session = start_cheap_block(MTP_ITSELF, 1);
    const struct outcome *outcome = run_one(&session, fixture_tokens(5), 5, sampled(100, 1));
    assert_true(outcome->n_accepted_drafts > 5 * outcome->n_rounds);
    stop(&session);

    session = start_cheap_block(MTP_NOISE, 1);
    voltaic_request_options options = sampled(100, 1);
    options.temperature = 0.2F;
    options.presence_penalty = 9;
    assert_in_range(run_one(&session, fixture_tokens(5), 5, options)->n_rounds, 3, 16);
    assert_in_range(run_one(&session, fixture_tokens(9), 9, options)->n_rounds, 2, 6); /* the probes */
    stop(&session);
}

CASE(ON_CPU | HEAVY, depth_falls_as_sequences_join)
{
    static const int32_t trials[][2] = {{2, 3}, {3, 1}, {4, 1}, {5, 0}};
    for (size_t t = 0; t < COUNT(trials); t++) {
        int32_t n_requests = trials[t][0];
        struct session session = start_cheap_block(MTP_ITSELF, n_requests);
        struct outcome *outcomes = temporary(n_requests * sizeof *outcomes);
        for (int i = 0; i < n_requests; i++)
            submit(&session, &outcomes[i], fixture_tokens(20) + i, 10, sampled(25, i));
        run_all(&session, outcomes, n_requests);
        assert_int_equal(count_of(&session, "drafts_made"),
                         trials[t][1] * count_of(&session, "draft_rounds"));
        assert_int_equal(count_of(&session, "steps"), 1 + 24 / (trials[t][1] + 1)); /* they stay together */
        stop(&session);
    }
}

/* With several stages, drafts add ids and the rows themselves to what crosses the link. */
CASE(ON_CPU, only_ids_and_rows_cross_the_link_in_a_round)
{
    struct session session =
        start(edited(with_mtp(QWEN35MOE, MTP_GOOD)), device, (struct setup){.n_stages = 2, .draft_depth = 3});
    run_one(&session, fixture_tokens(4), 4, sampled(20, 1));
    uint64_t n_rejected = count_of(&session, "drafts_made") - count_of(&session, "drafts_accepted");
    uint64_t row_bytes = (count_of(&session, "tokens_computed") + n_rejected) * 2 * 256 * sizeof(float);
    assert_true(count_of(&session, "draft_rounds") > 3);
    assert_in_range(count_of(&session, "link_bytes"), row_bytes,
                    row_bytes + 512 * count_of(&session, "steps"));
    assert_true(count_of(&session, "graph_replays") >
                2 * count_of(&session, "steps")); /* the drafts are graphs too */
    stop(&session);
}

/* ---- Lookup ---- */

CASE(ON_HOST, lookup_follows_the_latest_match_and_learns_how_often_that_is_right)
{
    int32_t tokens[6000], drafts[MAX_DRAFTS];
    for (int32_t i = 0; i < 3000; i++)
        tokens[i] = tokens[3000 + i] = i;
    struct lookup lookup = {0};
    for (int32_t n_tokens = 100; n_tokens < 3004; n_tokens++) /* its table grows meanwhile */
        assert_true(lookup_update(&lookup, tokens, n_tokens, 100) == 0);
    float early = lookup_update(&lookup, tokens, 3010, 100), late = lookup_update(&lookup, tokens, 3100, 100);
    assert_true(early > 0.5F && late > early && late > 0.95F);
    lookup_drafts(&lookup, tokens, drafts, MAX_DRAFTS);
    assert_memory_equal(drafts, tokens + 3100, sizeof drafts);

    for (int32_t i = 3100; i < 4000; i++) /* a list whose items begin alike, and always end differently */
        tokens[i] = i % 5 == 4 ? 10000 + i : 7 + i % 5;
    float misleading = lookup_update(&lookup, tokens, 3999, 100);
    assert_true(misleading > 0 && misleading < 0.2F);

    for (int32_t i = 4000; i < 4100; i++)
        tokens[i] = 20000 + i % 3;
    assert_true(lookup_update(&lookup, tokens, 4050, 100) > 0.7F);
    lookup_drafts(&lookup, tokens, drafts, MAX_DRAFTS);
    assert_memory_equal(drafts, tokens + 4050, sizeof drafts);
    free(lookup.table);
}

CASE(ON_BOTH, lookup_drafts_a_reply_that_repeats_itself)
{
    struct session session = START(LLAMA, device, .drafters = "none");
    const struct outcome *want = run_one(&session, fixture_tokens(4), 4, greedy(60));
    restart(&session, (struct setup){0});
    const struct outcome *got = run_one(&session, fixture_tokens(4), 4, greedy(60));
    expect_same_reply(got, want);
    assert_true(got->n_accepted_drafts > 20);
    stop(&session);
}
