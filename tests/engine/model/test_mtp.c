/* The MTP block: its arithmetic, its files, its place in a plan, and its caches in prefixes and state files.
 */
#include "engine/runtime/context.h"
#include "tests/support/mtp.h"
#include "tests/support/session.h"

#include <jansson.h>

static voltaic_model *open_outside(const char *name)
{
    voltaic_model *model;
    OK(voltaic_model_open(&model, outside_path(name, ".gguf"), &error));
    return model;
}

static const char *drafters_of(const struct session *session)
{
    voltaic_context_info info = {.size = sizeof info};
    OK(voltaic_context_describe(session->context, &info, &error));
    return info.drafters;
}

/* The logits of the block's row after a prompt, with `token` in place of the one that was sampled. */
static float *draft_logits(const struct session *session, const voltaic_token *prompt, int32_t n_prompt,
                           voltaic_token token)
{
    run_one(session, prompt, n_prompt, greedy(1));
    int last = session->model->plan.n_stages - 1;
    const struct program *program = &session->context->programs[last];
    struct device *device = session->model->plan.stages[last].device;
    struct step step = step_at(program->scratch.descriptor,
                               (struct step_shape){1, 1, 1, .has_decodes = true, .draft_depth = 1});
    struct queue *queue;
    struct error err;
    struct step_span span;
    float *logits = temporary(session->n_vocab * sizeof *logits);
    assert_int_equal(device->api->queue_open(device, &queue, &err), STATUS_OK);
    device->api->download(queue, &span, step.spans, sizeof span);
    assert_int_equal(device->api->queue_wait(queue, &err), STATUS_OK);
    device->api->upload(queue, program->tables.next_tokens + (size_t)span.slot * NARROW_ROWS, &token,
                        sizeof token);
    step.shape.drafts_common_tokens = program->tables.common_logits;
    draft_pass(program, queue, step);
    device->api->download(queue, logits,
                          step.shape.drafts_common_tokens ? program->tables.common_logits
                                                          : program->scratch.end.logits,
                          session->n_vocab * sizeof *logits);
    assert_int_equal(device->api->queue_wait(queue, &err), STATUS_OK);
    device->api->queue_close(queue);
    return logits;
}

/* The file is F32, so only the F16 cache rounds anything. */
static void expect_outside_logits(const struct fixture *model, const char *device)
{
    enum { N_PROMPT = N_REFERENCE_TOKENS - 1 };
    const voltaic_token *tokens = reference_tokens(model);
    const float *want =
        reference_logits(&(struct fixture){text_of("%s.mtp", model->name), .n_vocab = model->n_vocab});
    for (int n_stages = 1; n_stages <= 2; n_stages++) {
        struct session session =
            START(model, device, n_stages, .n_context = 256, .chunk_rows = n_stages == 1 ? 256 : 37);
        const float *got = draft_logits(&session, tokens, N_PROMPT, tokens[N_PROMPT]);
        expect_within(model->name, worst_difference(got, want, model->n_vocab),
                      is_card(device) ? 0.02 : 0.005);
        stop(&session);
    }
}

CASE(ON_BOTH, the_blocks_logits_are_llama_cpps)
{
    expect_outside_logits(OUTSIDE_QWEN35, device);
    expect_outside_logits(OUTSIDE_QWEN4EXP, device);
}

/* The rows of a vocabulary that is large enough to leave rare tokens out repeat those of a small one. */
CASE(ON_BOTH | LENGTHY, a_draft_has_the_common_and_the_control_tokens)
{
    enum { N_VOCAB = 301 * 500, FIRST_RARE = 98304, END_OF_RARE = (N_VOCAB - 512) / 128 * 128 };
    struct session small = start(edited(with_mtp(QWEN35, MTP_GOOD)), device, (struct setup){0});
    struct edit *edit = with_mtp(QWEN35, MTP_GOOD);
    for (int i = 0; i < 2; i++) {
        struct tensor *tensor = tensor_named(edit, i ? "output.weight" : "token_embd.weight");
        uint8_t *rows = temporary(500 * tensor->bytes);
        for (size_t copy = 0; copy < 500; copy++)
            memcpy(rows + copy * tensor->bytes, tensor->data, tensor->bytes);
        *tensor = (struct tensor){tensor->name,         tensor->type, 2,
                                  {256, N_VOCAB, 1, 1}, rows,         .bytes = 500 * tensor->bytes};
    }
    drop_keys(edit, "qwen35.vocab_size");
    struct session large = start(edited(edit), device, (struct setup){.n_context = 64});
    const float *want = draft_logits(&small, fixture_tokens(5), 5, 7),
                *got = draft_logits(&large, fixture_tokens(5), 5, 7);
    for (int32_t id = 0; id < N_VOCAB; id++)
        assert_true(id >= FIRST_RARE && id < END_OF_RARE ? got[id] < -1e20
                                                         : __builtin_fabsf(got[id] - want[id % 301]) < 1e-4);

    /* Sampling picks among 500 copies of a token, so most of this reply is rare, and is drafted with all of
     * them. */
    restart(&large, (struct setup){.n_context = 128, .drafters = "draft-mtp", .draft_depth = 1});
    voltaic_request_options options = sampled(is_card(device) ? 100 : 40, 1);
    options.top_k = 0, options.top_p = 1, options.temperature = 0.1F;
    const struct outcome *outcome = run_one(&large, fixture_tokens(5), 5, options);
    assert_true(outcome->n_accepted_drafts > outcome->n_rounds / 2);
    stop(&small);
    stop(&large);
}

/* PyTorch has 1.92 tokens a round on these prompts. It leaves out the rounds that begin in the last four
 * tokens. */
CASE(ON_BOTH | LENGTHY, a_trained_block_is_accepted_as_often_as_in_pytorch)
{
    for (int is_apart = 0; is_apart < 2; is_apart++) {
        struct session session = start(
            open_outside(is_apart ? "drafting/pycoder-no-mtp" : "drafting/pycoder"), device,
            (struct setup){.n_stages = 1 + 2 * is_apart,
                           .n_context = 512,
                           .draft_depth = 3,
                           .drafters = is_apart ? "draft-mtp" : NULL,
                           .mtp_path = is_apart ? outside_path("drafting/mtp-pycoder", ".gguf") : NULL});
        char *lines = read_file(outside_path("drafting/rounds", ".jsonl"));
        for (const char *line; (line = strtok_r(lines, "\n", &lines));) {
            json_t *record = json_loads(line, 0, NULL);
            const char *prompt = json_string_value(json_object_get(record, "prompt"));
            voltaic_token *tokens;
            size_t n_tokens;
            OK(voltaic_tokenize(session.model, prompt, strlen(prompt), 0, &tokens, &n_tokens, &error));
            run_one(&session, tokens, n_tokens, greedy(32));
            voltaic_free(tokens);
            json_decref(record);
        }
        double n_rounds = (double)reported(&session, VOLTAIC_REPORT_COUNT, "draft_rounds");
        double length = 1 + (double)reported(&session, VOLTAIC_REPORT_COUNT, "drafts_accepted") / n_rounds;
        print_message("%.3f tokens a round\n", length);
        assert_true(length >= 1.85);
        stop(&session);
    }
}

/* ---- Caches ---- */

/* The body sees `fixture`, which has one residual stream and then several. */
#define BLOCK_CASE(places, name)                                                                             \
    static void name##_in(const struct fixture *fixture, const char *device);                                \
    CASE(places, name)                                                                                       \
    {                                                                                                        \
        name##_in(QWEN35MOE, device);                                                                        \
        name##_in(QWEN4EXP, device);                                                                         \
    }                                                                                                        \
    static void name##_in(const struct fixture *fixture, const char *device)

static void expect_same_drafts(const float *got, const float *want, int32_t n_vocab)
{
    assert_memory_equal(got, want, n_vocab * sizeof *want);
}

BLOCK_CASE(ON_CPU | HEAVY, prefixes_and_state_files_have_the_blocks_caches)
{
    const char *folder = make_folder(), *with = text_of("%s/with", folder),
               *without = text_of("%s/without", folder);
    const voltaic_token *tokens = fixture_tokens(80);
    struct setup setup = {.n_stages = 2, .reuses = true},
                 plain = {.n_stages = 2, .reuses = true, .drafters = "none"};
    struct session session = start(edited(with_mtp(fixture, MTP_GOOD)), device, setup);
    const float *cold = draft_logits(&session, tokens, 80, 5);

    restart(&session, setup);
    OK(voltaic_state_save(session.context, run_one(&session, tokens, 71, keeping())->request, with, &error));
    expect_same_drafts(draft_logits(&session, tokens, 80, 5), cold, session.n_vocab);
    restart(&session, setup);
    OK(voltaic_state_load(session.context, with, NULL, &error));
    expect_same_drafts(draft_logits(&session, tokens, 80, 5), cold, session.n_vocab);
    assert_int_equal(reported(&session, VOLTAIC_REPORT_COUNT, "tokens_cached"), 70);

    /* Either kind of context opens either version. */
    restart(&session, plain);
    OK(voltaic_state_load(session.context, with, NULL, &error));
    const struct outcome *want = run_one(&session, tokens, 80, sampled(20, 1));
    OK(voltaic_state_save(session.context, run_one(&session, tokens, 71, keeping())->request, without,
                          &error));
    assert_int_equal(want->n_cached, 70);
    assert_int_equal(read_file(with)[8], 3);
    assert_int_equal(read_file(without)[8], 1);
    setup.draft_depth = 2;
    restart(&session, setup);
    OK(voltaic_state_load(session.context, without, NULL, &error));
    const struct outcome *got = run_one(&session, tokens, 80, sampled(20, 1));
    expect_same_outcome(got, want);
    assert_int_equal(got->n_cached, 70);
    assert_true(got->n_accepted_drafts > 3);
    stop(&session);
    assert_int_equal(remove(with) || remove(without) || remove(folder), 0);
}

/* The block reads the last layer's result even in steps with no outputs, and even from another stage. */
BLOCK_CASE(ON_CPU, a_last_stage_with_no_layers_drafts_alike)
{
    const voltaic_token *tokens = fixture_tokens(40);
    struct setup setup = {.chunk_rows = 16};
    struct session session = start(edited(with_mtp(fixture, MTP_GOOD)), device, setup);
    const float *want = draft_logits(&session, tokens, 40, 5);
    stop(&session);
    setup.n_stages = 2;
    setup.split = (float[]){100, 1};
    session = start(edited(with_mtp(fixture, MTP_GOOD)), device, setup);
    expect_same_drafts(draft_logits(&session, tokens, 40, 5), want, session.n_vocab);
    stop(&session);
}

/* Rounds leave the block's caches as a prompt of the same tokens does. */
BLOCK_CASE(ON_CPU | HEAVY, rounds_keep_the_blocks_caches_true)
{
    struct setup setup = {.reuses = true, .draft_depth = 3};
    struct session session = start(edited(with_mtp(fixture, MTP_GOOD)), device, setup);
    voltaic_token *tokens = fixture_tokens(80);
    const struct outcome *reply = run_one(&session, tokens, 50, sampled(30, 1));
    assert_in_range(reply->n_accepted_drafts, 5, 3 * reply->n_rounds - 5);
    memcpy(tokens + 50, reply->tokens, 30 * sizeof *tokens);
    const float *got = draft_logits(&session, tokens, 80, 5);
    assert_int_equal(reported(&session, VOLTAIC_REPORT_COUNT, "tokens_cached"), 79);
    restart(&session, setup);
    expect_same_drafts(got, draft_logits(&session, tokens, 80, 5), session.n_vocab);
    stop(&session);
}

/* ---- Plans ---- */

struct planned {
    voltaic_stage_info last;
    int n_stages;
    char warnings[1024];
};

static void take_stage(void *user, const voltaic_stage_info *stage)
{
    ((struct planned *)user)->last = *stage;
    ((struct planned *)user)->n_stages++;
}

static void take_warning(void *user, int32_t level, const char *line)
{
    struct planned *planned = user;
    size_t length = strlen(planned->warnings);
    if (level == VOLTAIC_LOG_WARNING && !strstr(line, "no CUDA back end"))
        snprintf(planned->warnings + length, sizeof planned->warnings - length, "%s", line);
}

static struct planned plan_on(const voltaic_model *model, const char *drafters, uint64_t card_bytes,
                              size_t n_cards)
{
    struct planned planned = {0};
    voltaic_load_options load = load_options(NULL, (struct setup){0});
    load.assumed_cards = (uint64_t[]){card_bytes, card_bytes};
    load.n_assumed_cards = n_cards;
    load.log = take_warning;
    load.user = &planned;
    voltaic_context_options options =
        context_options((struct setup){.n_context = 512, .chunk_rows = 64, .drafters = drafters});
    OK(voltaic_model_plan(model, &load, &options, take_stage, &planned, &error));
    return planned;
}

static uint64_t card_for(const voltaic_model *model, const char *drafters)
{
    voltaic_stage_info stage = plan_on(model, drafters, (uint64_t)16 << 30, 1).last;
    return stage.weight_bytes + stage.cache_bytes + stage.scratch_bytes + DRIVER_BYTES + (256 << 20);
}

CASE(ON_HOST, drafters_are_dropped_if_the_model_fits_only_without_them)
{
    voltaic_model *model = edited(with_mtp(QWEN35, MTP_GOOD));
    uint64_t with_both = card_for(model, NULL), with_lookup = card_for(model, "ngram-mod");
    struct planned whole = plan_on(model, NULL, with_both, 1), tight = plan_on(model, NULL, with_both - 1, 1);
    assert_string_equal(whole.warnings, "");
    assert_true(whole.last.mtp_weight_bytes > 0 && whole.last.mtp_cache_bytes > 0);
    assert_string_equal(tight.warnings, "memory is short, so the model runs without its MTP block");
    assert_int_equal(tight.last.weight_bytes, whole.last.weight_bytes - whole.last.mtp_weight_bytes);
    assert_int_equal(tight.last.cache_bytes, whole.last.cache_bytes - whole.last.mtp_cache_bytes);
    assert_int_equal(tight.last.mtp_weight_bytes + tight.last.mtp_cache_bytes, 0);
    assert_string_equal(plan_on(model, NULL, with_lookup - 1, 1).warnings,
                        "memory is short, so the model runs without any drafts");

    struct planned two = plan_on(model, NULL, with_both - 1, 2);
    assert_int_equal(two.n_stages, 1); /* another card would change the chunk */
    assert_string_equal(two.warnings, tight.warnings);
    voltaic_model_close(model);
}

static void take_plan(struct planned *planned, const voltaic_model *model, voltaic_load_options load,
                      voltaic_context_options options)
{
    if (voltaic_model_plan(model, &load, &options, take_stage, planned, &error))
        assert_int_equal(error.status, VOLTAIC_ERROR_MEMORY);
}

/* The cards grow from too small for the model to large enough for everything. */
static void sweep_cards(const struct fixture *fixture, size_t n_cards)
{
    struct edit *edit = with_mtp(fixture, MTP_GOOD);
    set_integer(edit, text_of("%s.context_length", fixture->name), 65536);
    voltaic_model *model = edited(edit);
    int n_plans[2] = {0}; /* without the block, and with it */
    for (uint64_t spare = 1 << 20; spare < 1 << 30; spare += spare / 4) {
        uint64_t bytes = DRIVER_BYTES + (256 << 20) + spare;
        voltaic_load_options load = load_options(NULL, (struct setup){0});
        load.assumed_cards = (uint64_t[]){bytes, bytes};
        load.n_assumed_cards = n_cards;
        load.n_offloaded_layers = -1;
        voltaic_context_options options;
        voltaic_context_defaults(&options, sizeof options);
        options.n_parallel = 16;
        options.min_parallel = 1;
        options.preferred_context = 8192;
        struct planned with = {0}, without = {0};
        take_plan(&with, model, load, options);
        options.drafters = "none";
        take_plan(&without, model, load, options);

        assert_int_equal(with.n_stages, without.n_stages);
        assert_int_equal(with.last.chunk_rows, without.last.chunk_rows);
        assert_int_equal(with.last.n_parallel, without.last.n_parallel);
        assert_true(with.last.n_expert_slots >= without.last.n_expert_slots); /* a halved context adds some */
        assert_in_range(with.last.n_context, without.last.n_context / 2, without.last.n_context);
        n_plans[with.last.mtp_weight_bytes > 0] += with.n_stages > 0;
    }
    assert_true(n_plans[0] > 0 && n_plans[1] > 0);
    voltaic_model_close(model);
}

CASE(ON_HOST, drafters_cost_no_card_chunk_sequence_or_cached_expert)
{
    sweep_cards(QWEN35, 2);
    sweep_cards(QWEN35MOE, 1);
}

/* ---- Files ---- */

static voltaic_status load_with(const struct fixture *fixture, struct edit *block, const char *drafters)
{
    const char *folder = make_folder(), *path = text_of("%s/mtp.gguf", folder);
    if (block)
        save_edited(path, block);
    voltaic_model *model = open_fixture(fixture);
    struct setup setup = {.mtp_path = block ? path : NULL, .drafters = drafters};
    voltaic_load_options load = load_options("CPU", setup);
    voltaic_context_options options = context_options(setup);
    voltaic_status status = voltaic_model_load(model, &load, &options, &error);
    if (status && block)
        expect_phrase(error.message, path);
    voltaic_model_close(model);
    remove(path);
    assert_int_equal(remove(folder), 0);
    return status;
}

CASE(ON_HOST, a_block_of_another_model_is_refused_with_the_reason)
{
    OK(load_with(QWEN35, with_mtp(QWEN35, MTP_GOOD), NULL));
    REFUSED(load_with(QWEN35, with_mtp(QWEN35MOE, MTP_GOOD), NULL), VOLTAIC_ERROR_FORMAT,
            "architecture \"qwen35moe\" and not qwen35");
    REFUSED(load_with(QWEN35, with_mtp(QWEN35, MTP_ITSELF), NULL), VOLTAIC_ERROR_FORMAT,
            "layers: 1, and not 4");
    REFUSED(load_with(QWEN35, edit_fixture("qwen35"), NULL), VOLTAIC_ERROR_FORMAT, "has no MTP block");
    REFUSED(load_with(LLAMA, edit_fixture("llama"), NULL), VOLTAIC_ERROR_UNSUPPORTED,
            "architecture llama has none");

    struct edit *edit = with_mtp(QWEN35, MTP_GOOD);
    scale_as_floats(edit, "output_norm.weight", 1.02F); /* as after fine-tuning */
    OK(load_with(QWEN35, edit, NULL));
    edit = with_mtp(QWEN35, MTP_GOOD);
    scale_as_floats(edit, "output_norm.weight", 1.3F);
    REFUSED(load_with(QWEN35, edit, NULL), VOLTAIC_ERROR_FORMAT, "another model of the same shape");
    edit = only_mtp(QWEN4EXP);
    scale_as_floats(edit, "output_hc_norm.weight", 1.3F);
    REFUSED(load_with(QWEN4EXP, edit, NULL), VOLTAIC_ERROR_FORMAT, "whose output_hc_norm.weight differs");

    edit = with_mtp(QWEN35, MTP_GOOD);
    struct edit *other = edit_fixture("llama");
    drop_keys(edit, "tokenizer.ggml.tokens");
    for (size_t i = 0; i < other->n_values; i++)
        if (gguf_string_is(other->values[i].key, "tokenizer.ggml.tokens"))
            edit->values[edit->n_values++] = other->values[i];
    REFUSED(load_with(QWEN35, edit, NULL), VOLTAIC_ERROR_FORMAT, "whose vocabulary differs");
    abandon_edit(other);

    edit = with_mtp(QWEN35, MTP_GOOD);
    drop_tensor(edit, "blk.4.nextn.hnorm.weight");
    REFUSED(load_with(QWEN35, edit, NULL), VOLTAIC_ERROR_FORMAT, "blk.4.nextn.hnorm.weight is missing");
}

/* The model's own keys then say nothing of the block, which has an indexer all the same. */
BLOCK_CASE(ON_BOTH | HEAVY, a_block_drafts_alike_from_a_file_of_its_own)
{
    const char *folder = make_folder(), *path = text_of("%s/mtp.gguf", folder);
    save_edited(path, only_mtp(fixture));
    struct session whole = start(edited(with_mtp(fixture, MTP_GOOD)), device, (struct setup){0});
    struct session apart =
        start(edited(without_mtp(fixture)), device, (struct setup){.n_stages = 2, .mtp_path = path});
    expect_same_drafts(draft_logits(&apart, fixture_tokens(50), 50, 5),
                       draft_logits(&whole, fixture_tokens(50), 50, 5), whole.n_vocab);
    stop(&whole);
    stop(&apart);
    assert_int_equal(remove(path) || remove(folder), 0);
}

CASE(ON_HOST, drafters_are_named_and_checked)
{
    REFUSED(load_with(QWEN35, NULL, "draft-mtp"), VOLTAIC_ERROR_UNSUPPORTED, "the model has no MTP block");
    OK(load_with(QWEN35, NULL, "ngram-mod,draft-mtp"));
    static const char *const wrong[] = {"", "draft-eagle3", "none,ngram-mod", "ngram-mod,"};
    for (size_t i = 0; i < COUNT(wrong); i++)
        REFUSED(load_with(QWEN35, NULL, wrong[i]), VOLTAIC_ERROR_ARGUMENT,
                "a list of draft-mtp and ngram-mod");
}

/* The model itself needs none of the block's tensors. */
CASE(ON_CPU, a_model_runs_without_a_block_that_cannot)
{
    struct edit *edit = with_mtp(QWEN35MOE, MTP_GOOD);
    tensor_named(edit, "blk.2.nextn.eh_proj.weight")->type = TYPE_ID_UNDEFINED;
    voltaic_model *model = edited(edit);
    expect_phrase(plan_on(model, NULL, (uint64_t)16 << 30, 1).warnings,
                  "without draft-mtp: blk.2.nextn.eh_proj.weight has a type");
    struct session session = start(model, device, (struct setup){0});
    assert_string_equal(drafters_of(&session), "ngram-mod");
    stop(&session);

    session = start(edited(with_mtp(QWEN35MOE, MTP_GOOD)), device, (struct setup){.drafters = "none"});
    restart(&session, (struct setup){0}); /* the load has left it out */
    assert_string_equal(drafters_of(&session), "ngram-mod");
    stop(&session);
}

/* Its own embeddings, norm and output matrix stand in for the model's. */
CASE(ON_CPU, a_block_may_have_ends_of_its_own)
{
    struct session usual = start(edited(with_mtp(QWEN35MOE, MTP_GOOD)), device, (struct setup){0});
    struct edit *edit = with_mtp(QWEN35MOE, MTP_GOOD);
    copy_tensor(edit, "token_embd.weight", "blk.2.nextn.embed_tokens.weight");
    copy_tensor(edit, "output.weight", "blk.2.nextn.shared_head_head.weight");
    copy_tensor(edit, "output_norm.weight", "blk.2.nextn.shared_head_norm.weight");
    scale_as_floats(edit, "blk.2.nextn.shared_head_norm.weight", 4);
    scale_as_floats(edit, "blk.2.nextn.shared_head_head.weight", 0.25F);
    size_t n_values;
    memset(floats_of(edit, "token_embd.weight", &n_values) + (size_t)299 * 256, 0, 256 * sizeof(float));
    struct session own = start(edited(edit), device, (struct setup){.n_stages = 2});
    const voltaic_token prompt[] = {1, 2, 3};
    expect_same_drafts(draft_logits(&own, prompt, 3, 299), draft_logits(&usual, prompt, 3, 299),
                       usual.n_vocab);
    stop(&usual);
    stop(&own);
}
