/* Scores and embeddings in a batch, against the fixtures' references and the library's own results. */
#include "tests/cli/jobs.h"
#include "voltaic.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { N_VOCAB = 301, N_EMBEDDING = 256 };

struct library {
    voltaic_model *model;
    voltaic_context *context;
};

static struct library open_library(const char *path)
{
    struct library library;
    voltaic_load_options load;
    voltaic_load_defaults(&load, sizeof load);
    load.devices = "CPU";
    load.n_threads = 1;
    assert_int_equal(voltaic_model_open(&library.model, path, NULL), VOLTAIC_OK);
    assert_int_equal(voltaic_model_load(library.model, &load, NULL, NULL), VOLTAIC_OK);
    assert_int_equal(voltaic_context_open(&library.context, library.model, NULL, NULL), VOLTAIC_OK);
    return library;
}

static void close_library(struct library library)
{
    voltaic_context_close(library.context);
    voltaic_model_close(library.model);
}

static double number_in(const json_t *array, size_t index)
{
    assert_true(json_is_real(json_array_get(array, index)));
    return json_real_value(json_array_get(array, index));
}

/* lm-eval's test of whether a token was the greedy choice. */
static int is_greedy(const json_t *logprobs, size_t index)
{
    json_t *top = json_array_get(at(logprobs, "top_logprobs"), index);
    double best = -INFINITY;
    for (void *each = json_object_iter(top); each; each = json_object_iter_next(top, each))
        best = fmax(best, json_real_value(json_object_iter_value(each)));
    return number_in(at(logprobs, "token_logprobs"), index) == best;
}

TEST(a_scored_prompt_matches_the_reference)
{
    new_job();
    const char *ids = output_of(shell("paste -sd, \"$VOLTAIC_FIXTURES/tokens.txt\" | tr -d '\\n'"));
    for (int max_tokens = 0; max_tokens < 2; max_tokens++)
        add_line("{'prompt': [[%s]], 'echo': true, 'logprobs': 1, 'max_tokens': %d, 'temperature': 0}", ids,
                 max_tokens);
    const json_t *records = run_job("-m qwen35.gguf", 0);
    for (int max_tokens = 0; max_tokens < 2; max_tokens++) {
        const json_t *logprobs = at(body_of_line(records, 1 + max_tokens), "choices.0.logprobs");
        static const char *const lists[] = {"tokens", "token_logprobs", "top_logprobs", "text_offset"};
        for (int i = 0; i < 4; i++)
            assert_int_equal(json_array_size(at(logprobs, lists[i])), 130 + max_tokens);
        assert_json(at(logprobs, "token_logprobs.0"), "null");
        assert_json(at(logprobs, "top_logprobs.0"), "null");
        char *reference = (char *)output_of(shell("cut -f2 \"$VOLTAIC_FIXTURES/qwen35.logprobs.txt\""));
        /* Twice what an F16 cache moves llama.cpp's own results by. */
        for (size_t i = 1; i < 130; i++)
            assert_near(number_in(at(logprobs, "token_logprobs"), i), strtod(reference, &reference), 0.0036);
    }
    assert_true(is_greedy(at(body_of_line(records, 2), "choices.0.logprobs"), 130));
}

TEST(alternatives_are_the_likeliest_of_the_librarys_logits)
{
    static float logits[N_VOCAB];
    struct library library = open_library("qwen2.gguf");
    assert_int_equal(voltaic_logits(library.context, (voltaic_token[]){65, 66}, 2, 1, logits, N_VOCAB, NULL),
                     VOLTAIC_OK);
    close_library(library);
    double sum = 0;
    for (int token = 0; token < N_VOCAB; token++)
        sum += exp((double)logits[token]);

    new_job();
    for (int token = 0; token < N_VOCAB; token++)
        add_line("{'prompt': [65, 66, %d], 'echo': true, 'logprobs': %d, 'max_tokens': 0}", token,
                 token % 2 ? 20 : 3);
    const json_t *records = run_job(BYTES, 0);
    for (int token = 0; token < N_VOCAB; token++) {
        int rank = 0, n_listed = token % 2 ? 20 : 3;
        for (int other = 0; other < N_VOCAB; other++)
            rank += logits[other] > logits[token];
        const json_t *logprobs = at(body_of_line(records, token + 1), "choices.0.logprobs");
        const json_t *top = at(logprobs, "top_logprobs.2");
        assert_near(number_in(at(logprobs, "token_logprobs"), 2), logits[token] - log(sum), 1e-4);
        assert_int_equal(is_greedy(logprobs, 2), rank == 0);
        assert_int_equal(json_object_size(top), n_listed + (rank >= n_listed));
        assert_true(json_equal(json_object_get(top, text_at(logprobs, "tokens.2")),
                               at(logprobs, "token_logprobs.2")));
    }
}

TEST(tokens_that_read_alike_lose_no_alternative)
{
    /* This vocabulary has a byte token and a piece for a space: 35 and the one that " " becomes. */
    const char *space =
        output_of(shell("voltaic tokenize" PIECES "--no-bos -p ' ' | head -n 1 | tr -d '\\n'"));
    assert_string_not_equal(space, "35");
    new_job();
    for (int before = 3; before < 303; before++)
        add_line("{'prompt': [[%d, 35], [%d, %s]], 'echo': true, 'logprobs': 20, 'max_tokens': 0}", before,
                 before, space);
    const json_t *records = run_job(PIECES, 0);
    int n_collisions = 0;
    for (int line = 1; line <= 300; line++) {
        const json_t *byte = at(body_of_line(records, line), "choices.0.logprobs");
        const json_t *piece = at(body_of_line(records, line), "choices.1.logprobs");
        const json_t *top = at(byte, "top_logprobs.1"), *renamed = json_object_get(top, "token_id:35");
        assert_true(json_object_size(top) >= 20);
        if (!renamed)
            continue;
        n_collisions++;
        assert_true(json_equal(renamed, at(byte, "token_logprobs.1")));
        assert_near(json_real_value(at(top, " ")), json_real_value(at(piece, "token_logprobs.1")), 1e-4);
        assert_true(json_real_value(at(top, " ")) >= json_real_value(renamed));
    }
    assert_true(n_collisions);
}

TEST(parts_of_characters_have_names_and_offsets)
{
    const json_t *choice =
        at(answer_to(PIECES, "{'prompt': 'Hé\\u0000😀 the', 'echo': true, 'logprobs': 0, 'max_tokens': 0}"),
           "choices.0");
    assert_json(at(choice, "text"), "'Hé\\u0000😀 the'");
    assert_json(at(choice, "logprobs.tokens"),
                "['<s>', ' ', 'H', 'bytes:\\\\xc3', 'bytes:\\\\xa9', 'bytes:\\\\x00', 'bytes:\\\\xf0', "
                "'bytes:\\\\x9f', 'bytes:\\\\x98', 'bytes:\\\\x80', ' the']");
    assert_json(at(choice, "logprobs.text_offset"), "[0, 0, 0, 1, 1, 2, 3, 3, 3, 3, 4]");

    /* A character that is cut short, and the start of one past U+10FFFF. */
    choice = at(answer_to(BYTES, "{'prompt': [240, 159, 65, 244, 144, 66], 'echo': true, 'logprobs': 0, "
                                 "'max_tokens': 0}"),
                "choices.0");
    assert_json(at(choice, "text"), "'\\uFFFDA\\uFFFD\\uFFFDB'");
    assert_json(at(choice, "logprobs.text_offset"), "[0, 0, 1, 2, 3, 4]");
}

TEST(each_generated_token_lies_at_its_offset)
{
    const json_t *choice = at(answer_to(BYTES "--ignore-eos", "{'prompt': 'é', 'echo': true, 'logprobs': 0, "
                                                              "'max_tokens': 100, 'temperature': 5}"),
                              "choices.0");
    int n_checked = 0;
    for (size_t i = 0; i < 102; i++) {
        const char *token = json_string_value(json_array_get(at(choice, "logprobs.tokens"), i));
        if (!strncmp(token, "bytes:", 6) || !strncmp(token, "<|", 2))
            continue;
        const char *text = text_at(choice, "text");
        for (json_int_t n = json_integer_value(json_array_get(at(choice, "logprobs.text_offset"), i)); n; n--)
            while ((*++text & 0xC0) == 0x80)
                continue;
        assert_memory_equal(text, token, strlen(token));
        n_checked++;
    }
    assert_true(n_checked > 20);
}

TEST(a_model_with_no_tokenizer_takes_and_gives_ids)
{
    copy_replacing("mute.gguf", "qwen2.gguf", "tokenizer.", "unrelated.");
    const json_t *choice =
        at(answer_to("-m mute.gguf", "{'prompt': [65, 66], 'echo': true, 'logprobs': 0, 'max_tokens': 0}"),
           "choices.0");
    assert_json(at(choice, "text"), "''");
    assert_json(at(choice, "logprobs.tokens"), "['token_id:65', 'token_id:66']");
}

static void assert_embeds(const json_t *embedding, struct library library, const char *text, int32_t pooling)
{
    voltaic_token tokens[8];
    for (size_t i = 0; text[i]; i++)
        tokens[i] = (unsigned char)text[i];
    float want[N_EMBEDDING];
    assert_int_equal(voltaic_embed(library.context, tokens, strlen(text), pooling, want, N_EMBEDDING, NULL),
                     VOLTAIC_OK);
    double length = 0;
    for (int i = 0; i < N_EMBEDDING; i++)
        length = hypot(length, want[i]);
    assert_int_equal(json_array_size(embedding), N_EMBEDDING);
    for (int i = 0; i < N_EMBEDDING; i++)
        assert_near(number_in(embedding, i), want[i] / length, 1e-5);
}

TEST(embeddings_are_the_librarys_at_unit_length)
{
    static const struct {
        const char *flags;
        int32_t pooling;
    } cases[] = {
        {"-m qwen35.gguf", VOLTAIC_POOL_AS_MODEL},
        {"-m qwen35.gguf --pooling mean", VOLTAIC_POOL_MEAN},
        {"-m qwen35.gguf --pooling cls", VOLTAIC_POOL_FIRST},
        {"-m qwen35.gguf --pooling last", VOLTAIC_POOL_LAST},
    };
    struct library library = open_library("qwen35.gguf");
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const json_t *body =
            answer_to(cases[i].flags, "{'url': '/v1/embeddings', 'body': {'input': ['ABC', [68, 69]]}}");
        assert_string_equal(text_at(body, "object"), "list");
        assert_string_equal(text_at(body, "data.1.object"), "embedding");
        assert_int_equal(count_at(body, "data.1.index"), 1);
        assert_int_equal(count_at(body, "usage.total_tokens"), 5);
        assert_embeds(at(body, "data.0.embedding"), library, "ABC", cases[i].pooling);
        assert_embeds(at(body, "data.1.embedding"), library, "DE", cases[i].pooling);
    }
    close_library(library);
}

TEST(base64_holds_the_same_floats)
{
    static const char *const models[] = {BYTES, PIECES}; /* with padding, and with none */
    for (int m = 0; m < 2; m++) {
        const json_t *numbers = at(answer_to(models[m], "{'input': 'ABC'}"), "data.0.embedding");
        float values[N_EMBEDDING];
        for (size_t i = 0; i < json_array_size(numbers); i++)
            values[i] = (float)number_in(numbers, i);
        write_bytes("floats", (const char *)values, json_array_size(numbers) * sizeof *values);
        assert_string_equal(text_at(answer_to(models[m], "{'input': 'ABC', 'encoding_format': 'base64'}"),
                                    "data.0.embedding"),
                            output_of(shell("base64 -w 0 floats")));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_scored_prompt_matches_the_reference),
        cmocka_unit_test(alternatives_are_the_likeliest_of_the_librarys_logits),
        cmocka_unit_test(tokens_that_read_alike_lose_no_alternative),
        cmocka_unit_test(parts_of_characters_have_names_and_offsets),
        cmocka_unit_test(each_generated_token_lies_at_its_offset),
        cmocka_unit_test(a_model_with_no_tokenizer_takes_and_gives_ids),
        cmocka_unit_test(embeddings_are_the_librarys_at_unit_length),
        cmocka_unit_test(base64_holds_the_same_floats),
    };
    return run_jobs_in_scratch(tests);
}
