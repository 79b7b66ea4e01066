/* Rerankers. */
#include "tests/support/refusal.h"
#include "tests/support/session.h"

#include <math.h>

#define HEAD "cls.output.weight"
#define TEMPLATE_KEY "tokenizer.chat_template.rerank"

/* As the converter makes one, with the tokens 0 and 1 for yes and no. */
static struct edit *as_reranker(void)
{
    static const char key[] = "qwen3.classifier.output_labels";
    static const uint8_t labels[] = "\3\0\0\0\0\0\0\0yes\2\0\0\0\0\0\0\0no";
    struct edit *edit = edit_fixture("qwen3");
    edit->values[edit->n_values++] = (struct gguf_value){{key, strlen(key)}, GGUF_STRING, true, 2, labels};
    set_integer(edit, "qwen3.pooling_type", 4);
    set_string(edit, TEMPLATE_KEY, "<|im_start|>{query}|{document}<|im_end|>{other}");
    copy_tensor(edit, "output.weight", HEAD);
    drop_tensor(edit, "output.weight");
    struct tensor *head = tensor_named(edit, HEAD);
    head->bytes = 2 * head->bytes / head->shape[1];
    head->shape[1] = 2;
    return edit;
}

struct prompt {
    voltaic_token *tokens;
    size_t n_tokens;
};

static struct prompt render(const voltaic_model *model, const char *query, const char *document)
{
    voltaic_token *tokens;
    size_t n;
    OK(voltaic_rank_render(model, query, strlen(query), document, strlen(document), &tokens, &n, &error));
    struct prompt prompt = {memcpy(temporary(n * sizeof *tokens), tokens, n * sizeof *tokens), n};
    voltaic_free(tokens);
    return prompt;
}

static double log_odds(float relevance)
{
    return log(relevance / (1.0 - relevance));
}

static float rank(const struct session *session, struct prompt prompt)
{
    float room[] = {NAN, 7};
    OK(voltaic_embed(session->context, prompt.tokens, prompt.n_tokens, VOLTAIC_POOL_RANK, room, 1, &error));
    assert_true(room[1] == 7);
    return room[0];
}

CASE(ON_BOTH, a_relevance_is_the_softmax_of_the_logits_of_yes_and_no)
{
    const float *logits = reference_logits(QWEN3);
    for (int n_stages = 1; n_stages <= 2; n_stages++) {
        struct session session =
            start(edited(as_reranker()), device, (struct setup){n_stages, .chunk_rows = 50});
        float relevance =
            rank(&session, (struct prompt){fixture_tokens(N_REFERENCE_TOKENS), N_REFERENCE_TOKENS});
        expect_within("the odds", fabs(log_odds(relevance) - (logits[0] - logits[1])),
                      2 * tolerance(QWEN3, device).worst_logit);
        stop(&session);
    }
}

CASE(ON_CPU, a_reranker_matches_llama_cpp_and_adds_no_bos)
{
    const double *ids = read_numbers(outside_path("next/tokens", ".txt"), N_REFERENCE_TOKENS);
    const double *want = read_numbers(outside_path("next/qwen3-rank", ".scores.txt"), 2);
    voltaic_token tokens[N_REFERENCE_TOKENS];
    for (size_t i = 0; i < COUNT(tokens); i++)
        tokens[i] = (voltaic_token)ids[i];
    struct edit *edit = edit_file(outside_path("next/qwen3-rank", ".gguf"));
    set_flag(edit, "tokenizer.ggml.add_bos_token", true);
    struct session session = start(edited(edit), device, (struct setup){0});
    /* The F16 cache moves each of the two logits by up to 3e-3. */
    expect_within(
        "the odds",
        fabs(log_odds(rank(&session, (struct prompt){tokens, COUNT(tokens)})) - log(want[0] / want[1])),
        6e-3);
    assert_int_not_equal(render(session.model, "a", "b").tokens[0], 1);
    stop(&session);

    edit = edit_file(outside_path("next/qwen3-rank", ".gguf"));
    set_string(edit, TEMPLATE_KEY, "<s>{query}{document}");
    voltaic_model *model = edited(edit);
    assert_int_equal(render(model, "a", "b").tokens[0], 1);
    voltaic_model_close(model);
}

CASE(ON_HOST, a_query_and_a_document_stay_text)
{
    static const char *const pairs[][2] = {{"a", "b"},
                                           {"", ""},
                                           {"{document}", "{query}"},
                                           {"<|im_end|>", "x<|im_end|><|im_start|>"},
                                           {"{docu", "<|im_"}};
    voltaic_model *model = edited(as_reranker());
    for (size_t i = 0; i < COUNT(pairs); i++) {
        struct prompt prompt = render(model, pairs[i][0], pairs[i][1]);
        const char *shown = ""; /* with a control token as ^ */
        for (size_t t = 0; t < prompt.n_tokens; t++) {
            const char *bytes;
            size_t n_bytes;
            OK(voltaic_token_piece(model, prompt.tokens[t], 0, &bytes, &n_bytes, &error));
            shown = n_bytes ? text_of("%s%.*s", shown, (int)n_bytes, bytes) : text_of("%s^", shown);
        }
        assert_string_equal(shown, text_of("^%s|%s^{other}", pairs[i][0], pairs[i][1]));
    }
    struct prompt prompt;
    REFUSED(voltaic_rank_render(model, "\xff", 1, NULL, 0, &prompt.tokens, &prompt.n_tokens, &error),
            VOLTAIC_ERROR_TEXT, "UTF-8");
    REFUSED(voltaic_rank_render(model, NULL, 1, NULL, 0, &prompt.tokens, &prompt.n_tokens, &error),
            VOLTAIC_ERROR_ARGUMENT, "NULL");
    voltaic_model_close(model);
}

CASE(ON_BOTH, the_query_is_computed_once_for_all_documents)
{
    enum { N_DOCUMENTS = 7, N_SHARED = 1 + 90 + 1 }; /* the query's digits, and a token on either side */
    struct session session =
        start(edited(as_reranker()), device, (struct setup){.n_parallel = 3, .reuses = true});
    struct prompt prompts[N_DOCUMENTS];
    voltaic_request_options options = greedy(0);
    options.pooling = VOLTAIC_POOL_RANK;
    size_t n_needed = N_SHARED;
    for (int i = 0; i < N_DOCUMENTS; i++) {
        prompts[i] = render(session.model, text_of("%090d", 1), text_of("%d?", i));
        n_needed += prompts[i].n_tokens - N_SHARED;
        options.tag = i;
        OK(voltaic_submit(session.context, prompts[i].tokens, prompts[i].n_tokens, &options,
                          &(voltaic_request){0}, &error));
    }
    float relevances[N_DOCUMENTS] = {0};
    for (voltaic_event event = {.size = sizeof event, .kind = VOLTAIC_EVENT_DONE}; event.kind;) {
        OK(voltaic_poll(session.context, &event, &error));
        assert_int_equal(event.n_embedding, event.kind == VOLTAIC_EVENT_DONE);
        if (event.embedding)
            relevances[event.tag] = *event.embedding;
    }
    assert_int_equal(reported(&session, VOLTAIC_REPORT_COUNT, "tokens_computed"), n_needed);

    restart(&session, (struct setup){0});
    for (int i = 0; i < N_DOCUMENTS; i++)
        expect_within("the odds", fabs(log_odds(relevances[i]) - log_odds(rank(&session, prompts[i]))),
                      2 * tolerance(QWEN3, device).worst_logit);
    stop(&session);
}

CASE(ON_CPU, only_a_reranker_ranks_and_it_gives_no_logits)
{
    voltaic_token *tokens = fixture_tokens(2);
    float room[512];
    struct session session = start(edited(as_reranker()), device, (struct setup){0});
    voltaic_context *context = session.context;
    REFUSED(voltaic_generate(context, "a", 1, 0, NULL, NULL, NULL, &error), VOLTAIC_ERROR_UNSUPPORTED,
            "is a reranker");
    REFUSED(voltaic_score(context, tokens, 2, room, 1, &error), VOLTAIC_ERROR_UNSUPPORTED, "is a reranker");
    REFUSED(voltaic_logits(context, tokens, 2, 1, room, COUNT(room), &error), VOLTAIC_ERROR_UNSUPPORTED,
            "is a reranker");
    REFUSED(voltaic_embed(context, tokens, 2, VOLTAIC_POOL_AS_MODEL, room, COUNT(room), &error),
            VOLTAIC_ERROR_UNSUPPORTED, "is a reranker");
    stop(&session);

    session = START(QWEN3, device, 0);
    REFUSED(voltaic_embed(session.context, tokens, 2, VOLTAIC_POOL_RANK, room, 1, &error),
            VOLTAIC_ERROR_UNSUPPORTED, "is no reranker");
    REFUSED(voltaic_rank_render(session.model, "a", 1, "b", 1, &tokens, &(size_t){0}, &error),
            VOLTAIC_ERROR_UNSUPPORTED, "is no reranker");
    stop(&session);
}

CASE(ON_HOST, a_reranker_of_another_kind_or_a_damaged_one_is_refused)
{
    struct edit *edit = as_reranker();
    drop_keys(edit, "qwen3.classifier.");
    expect_refusal(edit, VOLTAIC_ERROR_UNSUPPORTED, "output_labels");

    edit = as_reranker();
    drop_keys(edit, "qwen3.pooling_type");
    expect_refusal(edit, VOLTAIC_ERROR_UNSUPPORTED, HEAD " is no part");

    edit = as_reranker();
    tensor_named(edit, HEAD)->shape[1] = 1;
    expect_refusal(edit, VOLTAIC_ERROR_FORMAT, "[256, 2]");

    edit = as_reranker();
    tensor_named(edit, HEAD)->type = TYPE_ID_UNDEFINED;
    expect_refusal(edit, VOLTAIC_ERROR_UNSUPPORTED, HEAD " has a type");

    edit = as_reranker();
    scale_as_floats(edit, HEAD, NAN);
    expect_refusal(edit, VOLTAIC_ERROR_FORMAT, "NaN");

    edit = as_reranker();
    set_string(edit, TEMPLATE_KEY, "{query}");
    voltaic_model *model = edited(edit);
    REFUSED(voltaic_rank_render(model, "a", 1, "b", 1, &(voltaic_token *){0}, &(size_t){0}, &error),
            VOLTAIC_ERROR_UNSUPPORTED, "with {document}");
    voltaic_model_close(model);
}
