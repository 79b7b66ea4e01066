/* The publisher's sampling defaults. */
#include "tests/cli/client.h"
#include "voltaic.h"

#include <math.h>
#include <string.h>

enum { GGUF_I32 = 5, GGUF_F32 = 6, GGUF_STRING = 8 };

struct key {
    const char *name;
    uint32_t kind;
    float value;
};

static void put_key(FILE *file, const char *name, uint32_t kind)
{
    fwrite(&(uint64_t){strlen("general.sampling.") + strlen(name)}, 8, 1, file);
    fprintf(file, "general.sampling.%s", name);
    fwrite(&kind, 4, 1, file);
}

/* Writes own.gguf: qwen2.gguf with more keys, and a last one that keeps its tensors aligned. */
static void publish(const struct key *keys)
{
    enum { HEADER_BYTES = 24, KEY_COUNT_AT = 16, ALIGNMENT = 32 };
    FILE *from = fopen("qwen2.gguf", "r"), *to = fopen("own.gguf", "w");
    uint64_t header[3];
    assert_int_equal(fread(header, HEADER_BYTES, 1, from), 1);
    fseek(to, HEADER_BYTES, SEEK_SET);
    for (; keys->name; keys++, header[KEY_COUNT_AT / 8]++) {
        put_key(to, keys->name, keys->kind);
        if (keys->kind == GGUF_STRING)
            fwrite(&(uint64_t){0}, 8, 1, to);
        else if (keys->kind == GGUF_I32)
            fwrite(&(int32_t){(int32_t)keys->value}, 4, 1, to);
        else
            fwrite(&keys->value, 4, 1, to);
    }
    put_key(to, "padding", GGUF_STRING);
    uint64_t n_spaces = ALIGNMENT - (uint64_t)(ftell(to) + 8 - HEADER_BYTES) % ALIGNMENT;
    fwrite(&n_spaces, 8, 1, to);
    fprintf(to, "%*s", (int)n_spaces, "");
    header[KEY_COUNT_AT / 8]++;
    for (int byte; (byte = getc(from)) != EOF;)
        putc(byte, to);
    rewind(to);
    fwrite(header, HEADER_BYTES, 1, to);
    fclose(from);
    assert_int_equal(fclose(to), 0);
}

#define OWN " -m own.gguf "
#define SAMPLING ON_CPU "-p hello -n 40 -s 1 --ignore-eos "
#define FLAGS "--temp 5 --top-k 9 --top-p 0.5 --min-p 0.25 --repeat-penalty 0.5 --repeat-last-n 3"
#define USUAL "--temp 0.8 --top-k 40 --top-p 0.95 --min-p 0.05 --repeat-penalty 1 --repeat-last-n 64"

static const struct key all_keys[] = {{"temp", GGUF_F32, 5},
                                      {"top_k", GGUF_I32, 9},
                                      {"top_p", GGUF_F32, 0.5F},
                                      {"min_p", GGUF_F32, 0.25F},
                                      {"penalty_repeat", GGUF_F32, 0.5F},
                                      {"penalty_last_n", GGUF_I32, 3},
                                      {0}};

TEST(info_shows_them)
{
    publish(all_keys);
    assert_contains(output_of(shell("voltaic info" OWN ON_CPU)), "sampling:         " FLAGS "\n");
    assert_contains(output_of(shell("voltaic info" BYTES ON_CPU)), "sampling:         " USUAL "\n");
}

TEST(they_stand_in_for_flags)
{
    publish(all_keys);
    write_template();
    static const char *const commands[] = {"run", "chat" TEMPLATE};
    for (int i = 0; i < 2; i++) {
        const char *own = output_of(shell("voltaic %s" OWN SAMPLING, commands[i]));
        const char *usual = output_of(shell("voltaic %s" BYTES SAMPLING, commands[i]));
        assert_string_not_equal(own, usual);
        assert_string_equal(output_of(shell("voltaic %s" BYTES SAMPLING FLAGS, commands[i])), own);
        assert_string_equal(output_of(shell("voltaic %s" OWN SAMPLING USUAL, commands[i])), usual);
    }
}

#define BODY "'prompt': 'hello', 'max_tokens': 40, 'seed': 1, 'ignore_eos': true"

TEST(they_stand_in_for_fields)
{
    publish(all_keys);
    const json_t *want = at(answer_to(BYTES FLAGS, "{" BODY "}"), "choices");
    assert_true(json_equal(at(answer_to(OWN "-n 0", "{" BODY "}"), "choices"), want));
    start_server(OWN);
    assert_true(json_equal(at(ok(post(TEXT_PATH, "{" BODY "}")), "choices"), want));
    assert_false(json_equal(at(ok(post(TEXT_PATH, "{" BODY ", 'top_k': 1}")), "choices"), want));
    stop_server();
}

TEST(a_malformed_key_is_named_and_stops_only_what_needs_it)
{
    static const struct {
        struct key key;
        const char *flag, *message;
    } cases[] = {
        {{"temp", GGUF_STRING, 0}, "--temp", "general.sampling.temp holds a value of type string"},
        {{"top_k", GGUF_F32, 2.5F}, "--top-k", "general.sampling.top_k is 2.5, expected a whole number"},
        {{"top_p", GGUF_F32, NAN}, "--top-p", "general.sampling.top_p is nan"},
        {{"min_p", GGUF_I32, 2}, "--min-p", "min_p is 2, expected a number from 0 to 1; set min_p yourself"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        publish((struct key[]){cases[i].key, {0}});
        struct result run = shell("voltaic run" OWN SAMPLING);
        assert_says(run, 1, cases[i].message);
        assert_null(strstr(run.err, "loaded in"));
        assert_says(shell("voltaic info" OWN ON_CPU), 0, cases[i].message);
        output_of(shell("voltaic run" OWN SAMPLING "%s 1", cases[i].flag));
    }
    output_of(shell("voltaic score" OWN ON_CPU "-p hello"));
    output_of(shell("voltaic bench" OWN ON_CPU "-p 2 -n 2 -r 1"));
}

static int32_t add_text(void *text, const voltaic_event *event)
{
    strncat(text, event->text, event->n_text_bytes);
    return 0;
}

static voltaic_status generate(char *text, voltaic_error *error)
{
    voltaic_load_options load;
    voltaic_load_defaults(&load, sizeof load);
    load.devices = "CPU";
    voltaic_request_options options;
    voltaic_request_defaults(&options, sizeof options);
    options.max_tokens = 40;
    options.seed = options.ignore_eos = 1;
    voltaic_model *model;
    voltaic_context *context = NULL;
    assert_false(voltaic_model_open(&model, "own.gguf", NULL) ||
                 voltaic_model_load(model, &load, NULL, NULL) ||
                 voltaic_context_open(&context, model, NULL, NULL) ||
                 voltaic_score(context, (voltaic_token[]){1, 2}, 2, &(float){0}, 1, NULL));
    voltaic_status status = voltaic_generate(context, "hello", 5, 0, &options, add_text, text, error);
    voltaic_context_close(context);
    voltaic_model_close(model);
    return status;
}

TEST(the_library_applies_them_unasked)
{
    char text[1024] = "";
    voltaic_error error;
    publish(all_keys);
    assert_int_equal(generate(text, &error), VOLTAIC_OK);
    assert_string_equal(text, output_of(shell("voltaic run" BYTES SAMPLING FLAGS)));
    publish((struct key[]){{"penalty_repeat", GGUF_F32, 0}, {0}});
    assert_int_equal(generate(text, &error), VOLTAIC_ERROR_FORMAT);
    assert_contains(error.message, "own.gguf: general.sampling.penalty_repeat is 0");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(info_shows_them),
        cmocka_unit_test(they_stand_in_for_flags),
        server_test(they_stand_in_for_fields),
        cmocka_unit_test(a_malformed_key_is_named_and_stops_only_what_needs_it),
        cmocka_unit_test(the_library_applies_them_unasked),
    };
    return run_jobs_in_scratch(tests);
}
