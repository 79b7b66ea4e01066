/* /v1/rerank, in a batch and in the server. */
#include "tests/cli/client.h"

#include <stdlib.h>

#define MODEL " -m \"$VOLTAIC_TEST_DATA\"/next/qwen3-rank.gguf "
#define RERANKER MODEL "-c 256 "
#define QUESTION "Where did Lily and Tim go to play with the big red ball on that sunny day?"
#define QUERY "'query': '" QUESTION "'"
#define THREE "['the park', {'text': 'Tim </s> {query}'}, 'Lily']"

TEST(documents_are_ranked_with_the_query_computed_once)
{
    need_outside_data();
    const json_t *body =
        answer_to(RERANKER "--report-json report.json", "{" QUERY ", 'documents': " THREE "}");
    assert_json(at(body, "object"), "'list'");
    assert_json(at(body, "model"), "'qwen3-rank.gguf'");
    assert_int_equal(json_array_size(at(body, "results")), 3);
    const json_t *report = kept_json(json_load_file("report.json", 0, NULL));
    int n_cached = count_at(body, "usage.prompt_tokens_details.cached_tokens");
    assert_int_equal(count_at(report, "tokens_computed"), count_at(body, "usage.prompt_tokens") - n_cached);
    /* The first document computes the query, and each of the others finds it. */
    struct result shared =
        shell("voltaic tokenize" MODEL "--no-bos -p 'Query: " QUESTION "\nDocument:' | wc -l");
    assert_int_equal(n_cached, 2 * strtol(output_of(shared), NULL, 10));

    new_job();
    add_line("{'url': '/v1/rerank', 'body': {" QUERY ", 'documents': ['the park']}}");
    add_line("{" QUERY ", 'documents': ['Tim </s> {query}'], 'cache_prompt': false}");
    add_line("{" QUERY ", 'texts': ['Lily']}");
    const json_t *records = run_job(RERANKER, 0);
    const double alone[] = {json_real_value(at(body_of_line(records, 1), "results.0.relevance_score")),
                            json_real_value(at(body_of_line(records, 2), "results.0.relevance_score")),
                            json_real_value(at(body_of_line(records, 3), "0.score"))};
    double last = 1;
    for (size_t i = 0; i < 3; i++) {
        const json_t *result = json_array_get(at(body, "results"), i);
        double score = json_real_value(at(result, "relevance_score"));
        assert_near(score, alone[count_at(result, "index")], 1e-4);
        assert_true(score > 0 && score < last);
        last = score;
    }

    assert_int_equal(json_array_size(run_job(RERANKER "--temp 0 --pooling mean --parse-special", 0)), 3);
    assert_says(shell(BATCH RERANKER FILES "-ctk q8_0"), 1, "was made with other flags");
}

TEST(the_server_answers_at_four_paths_and_in_two_shapes)
{
    need_outside_data();
    start_server(RERANKER "--embedding --pooling rank --reranking -np 2");
    const json_t *all = ok(post("/v1/rerank", "{" QUERY ", 'documents': " THREE ", 'model': 'any'}"));
    assert_int_equal(json_object_size(at(all, "results.0")), 2);
    static const char *const paths[] = {"/rerank", "/reranking", "/v1/reranking"};
    for (size_t n_best = 0; n_best < 3; n_best++) {
        const json_t *best =
            ok(post(paths[n_best], "{" QUERY ", 'documents': " THREE ", 'top_n': %zu}", n_best));
        assert_int_equal(json_array_size(at(best, "results")), n_best);
        assert_true(!n_best || json_equal(at(best, "results.0.index"), at(all, "results.0.index")));
    }
    const json_t *texts =
        ok(post("/rerank", "{'query': {'text': ''}, 'texts': ['é', 'é'], 'return_text': true, 'top_n': 9}"));
    assert_int_equal(json_array_size(texts), 2);
    assert_json(at(texts, "1.text"), "'é'");
    assert_json(at(ok(post("/rerank", "{'query': 'a', 'documents': ['b'], 'return_documents': true}")),
                   "results.0.document"),
                "{'text': 'b'}");

    static const char *const refusals[][3] = {
        {"{'documents': ['a']}", "missing_parameter", "query is missing"},
        {"{'query': 'a'}", "missing_parameter", "documents is missing"},
        {"{'query': 1, 'documents': ['a']}", "invalid_value", "query must hold text"},
        {"{'query': 'a', 'documents': 'a'}", "invalid_value", "documents must be an array"},
        {"{'query': 'a', 'texts': []}", "invalid_value", "texts must be an array"},
        {"{'query': 'a', 'documents': ['a', [1]]}", "invalid_value", "documents must hold text"},
        {"{'query': 'a', 'documents': ['a'], 'texts': ['a']}", "invalid_value", "not both"},
        {"{'query': 'a', 'documents': ['a'], 'top_n': -1}", "invalid_value", "top_n"},
        {"{'query': 'a', 'documents': [{'text': 'a', 'image': 'b'}]}", "unsupported_parameter", "text only"},
        {"{'query': 'a', 'texts': ['a'], 'raw_scores': true}", "unsupported_parameter", "raw_scores"},
    };
    for (size_t i = 0; i < sizeof refusals / sizeof *refusals; i++)
        assert_refusal(post("/rerank", "%s", refusals[i][0]), 400, refusals[i][1], refusals[i][2]);
    assert_refusal(post("/rerank", "{'query': 'a', 'texts': ['a', 'b', '%0300d']}", 0), 400,
                   "context_length_exceeded", "too long");
    assert_refusal(post(CHAT_PATH, "{'messages': [{'role': 'user', 'content': 'a'}]}"), 400, "invalid_value",
                   "use /v1/rerank");
    assert_refusal(post("/v1/embeddings", "{'input': 'a'}"), 400, "invalid_value", "is a reranker");
    stop_server();
}

TEST(a_reranker_is_named_by_info_and_refused_by_run_before_the_load)
{
    need_outside_data();
    assert_contains(output_of(shell("voltaic info" RERANKER ON_CPU)), "purpose:          reranking\n");
    assert_says(shell("voltaic run" RERANKER "-dev CUDA0 -p a"), 1, "is a reranker, which run cannot use");
}

TEST(another_model_does_not_rank_and_a_request_has_limits)
{
    new_job();
    add_line("{'query': 'a', 'documents': ['b']}");
    output_of(shell("echo '{\"query\": \"a\", \"texts\": [\"'$(seq -s '\",\"' 4097)'\"]}' >>in.jsonl"));
    const json_t *records = run_job(BYTES, 1);
    assert_error(records, 1, "invalid_value", "the model is no reranker");
    assert_error(records, 2, "limit_exceeded", "4097 results");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(documents_are_ranked_with_the_query_computed_once),
        server_test(the_server_answers_at_four_paths_and_in_two_shapes),
        cmocka_unit_test(a_reranker_is_named_by_info_and_refused_by_run_before_the_load),
        cmocka_unit_test(another_model_does_not_rank_and_a_request_has_limits),
    };
    return run_jobs_in_scratch(tests);
}
