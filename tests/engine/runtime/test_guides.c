/* Guides and biases: what they allow, and that nothing about scheduling changes their replies. */
#include "tests/support/edit.h"
#include "tests/support/mtp.h"
#include "tests/support/reciter.h"
#include "tests/support/session.h"

#include <jansson.h>
#include <math.h>

enum { FIXTURE_END = 300 };

/* Everything in it is bounded, so that a random model comes to an end. */
#define RECORD                                                                                               \
    "{\"type\": \"object\", \"additionalProperties\": false, \"required\": [\"name\", \"kind\", "            \
    "\"numbers\"], "                                                                                         \
    "\"properties\": {\"name\": {\"type\": \"string\", \"minLength\": 2, \"maxLength\": 6}, "                \
    "\"kind\": {\"enum\": [\"once upon a time\", \"hello world\", null]}, \"numbers\": {\"type\": "          \
    "\"array\", "                                                                                            \
    "\"minItems\": 2, \"maxItems\": 3, \"items\": {\"type\": \"integer\", \"minimum\": -5, \"maximum\": "    \
    "120}}}}"

static void expect_record(const char *text)
{
    json_t *record = json_loads(text, JSON_ALLOW_NUL, NULL), *kind, *numbers;
    const char *name;
    size_t n_bytes, n_characters = 0;
    if (json_unpack(record, "{s:s%, s:o, s:o !}", "name", &name, &n_bytes, "kind", &kind, "numbers",
                    &numbers))
        fail_msg("no record: %s", text);
    for (size_t i = 0; i < n_bytes; i++)
        n_characters += (name[i] & 0xC0) != 0x80;
    assert_in_range(n_characters, 2, 6);
    assert_true(json_is_null(kind) || !strcmp(json_string_value(kind), "once upon a time") ||
                !strcmp(json_string_value(kind), "hello world"));
    assert_in_range(json_array_size(numbers), 2, 3);
    for (size_t i = 0; i < json_array_size(numbers); i++) {
        assert_true(json_is_integer(json_array_get(numbers, i)));
        assert_in_range(json_integer_value(json_array_get(numbers, i)) + 5, 0, 125);
    }
    json_decref(record);
}

static voltaic_status try_guide(voltaic_guide **guide, const voltaic_model *model,
                                voltaic_guide_options options)
{
    options.size = sizeof options;
    options.reasoning_budget -= 1; /* so that leaving it out means none */
    return voltaic_guide_compile(guide, model, &options, &error);
}

#define BUDGET(n_tokens) .reasoning_budget = ((n_tokens) + 1)
#define TRY_GUIDE(model, ...) try_guide(&(voltaic_guide *){NULL}, model, (voltaic_guide_options){__VA_ARGS__})
#define GUIDE(model, ...) compiled(model, (voltaic_guide_options){__VA_ARGS__})

static voltaic_guide *compiled(const voltaic_model *model, voltaic_guide_options options)
{
    voltaic_guide *guide;
    OK(try_guide(&guide, model, options));
    return guide;
}

static voltaic_request_options guided(const voltaic_guide *guide, int32_t max_tokens, uint64_t seed)
{
    voltaic_request_options options = sampled(max_tokens, seed);
    options.guide = guide;
    options.ignore_eos = 0;
    return options;
}

/* ---- A random model ---- */

CASE(ON_BOTH, finished_replies_of_a_random_model_meet_their_schema)
{
    for (int i = 0; i < 2; i++) {
        struct session session = START(i ? LLAMA : QWEN2, device, .n_context = 2048, .n_parallel = 4);
        voltaic_guide *guide = GUIDE(session.model, .json_schema = RECORD);
        struct outcome *outcomes = temporary(4 * sizeof *outcomes);
        for (int seed = 0; seed < 4; seed++) {
            voltaic_request_options options = guided(guide, 400, seed);
            options.ignore_eos = seed % 2;
            options.top_k = seed < 2 ? 0 : seed - 1;
            submit(&session, &outcomes[seed], fixture_tokens(1 + 2 * seed), 1 + 2 * seed, options);
        }
        voltaic_guide_close(guide); /* the requests keep it */
        run_all(&session, outcomes, 4);
        for (int seed = 0; seed < 4; seed++) {
            assert_int_equal(outcomes[seed].finish, VOLTAIC_FINISH_STOP);
            expect_record(outcomes[seed].text);
        }
        stop(&session);
    }
}

/* Runs three replies at once, of which the last has biases. */
static struct outcome *run_three(const struct session *session, const voltaic_guide *guide,
                                 int32_t max_tokens)
{
    static const voltaic_bias biases[] = {{'e', 2}, {'t', -INFINITY}, {' ', 1.5F}};
    struct outcome *outcomes = temporary(3 * sizeof *outcomes);
    for (int i = 0; i < 3; i++) {
        voltaic_request_options options = guided(guide, max_tokens, i);
        options.ignore_eos = 1;
        options.biases = biases;
        options.n_biases = i == 2 ? COUNT(biases) : 0;
        submit(session, &outcomes[i], fixture_tokens(8) + i, 1, options);
    }
    run_all(session, outcomes, 3);
    return outcomes;
}

static void expect_same_bytes(const struct outcome *got, const struct outcome *want)
{
    for (int i = 0; i < 3; i++) {
        assert_string_equal(got[i].failure.message, "");
        assert_int_equal(got[i].finish, want[i].finish);
        assert_string_equal(got[i].text, want[i].text);
    }
}

/* It repeats itself, so that lookup drafts too. */
static const char repeating[] = "(([a-f]{2} and|[0-9] hello world|x[^x]?), )+";

CASE(ON_BOTH | HEAVY, drafts_and_stages_change_no_constrained_reply)
{
    const struct outcome *want = NULL;
    for (int n_stages = 1; n_stages <= 3; n_stages += 2) {
        struct setup setup = {.n_stages = n_stages, .n_context = 1024, .n_parallel = 3};
        struct session session = start(edited(with_mtp(QWEN35, MTP_GOOD)), device, setup);
        voltaic_guide *guide = GUIDE(session.model, .regex = repeating);
        const struct outcome *drafted = run_three(&session, guide, 50);
        assert_true(reported(&session, VOLTAIC_REPORT_COUNT, "drafts_accepted") > 0);
        setup.drafters = "none";
        restart(&session, setup);
        const struct outcome *plain = run_three(&session, guide, 50);
        want = want ? want : plain;
        expect_same_bytes(plain, want);
        assert_int_equal(reported(&session, VOLTAIC_REPORT_COUNT, "drafts_made"), 0);
        expect_same_bytes(drafted, want);
        voltaic_guide_close(guide);
        stop(&session);
    }
}

/* A card rounds rows that it computes again otherwise, which only the uniform model is sure not to notice. */
CASE(ON_BOTH | HEAVY, a_preempted_reply_keeps_its_place_in_the_grammar)
{
    struct setup setup = {.n_context = 1024, .n_parallel = 3};
    struct session session = start(is_card(device) ? open_uniform() : open_fixture(QWEN2), device, setup);
    voltaic_guide *guide = GUIDE(session.model, .regex = repeating);
    const struct outcome *want = run_three(&session, guide, 140);
    assert_int_equal(reported(&session, VOLTAIC_REPORT_COUNT, "preemptions"), 0);
    setup.n_context = 320;
    restart(&session, setup);
    expect_same_bytes(run_three(&session, guide, 140), want);
    assert_true(reported(&session, VOLTAIC_REPORT_COUNT, "preemptions") > 0);
    voltaic_guide_close(guide);
    stop(&session);
}

/* A strict tool leaves all text free that does not begin a call, and an unspent budget all of it. */
CASE(ON_BOTH | HEAVY, a_guide_that_allows_everything_changes_no_token)
{
    struct session session = START(QWEN2, device, .n_context = 256);
    voltaic_guide *guides[] = {GUIDE(session.model, .is_chat = 1, .chat_template = QWEN_JSON,
                                     .tools = "[{\"function\": {\"name\": \"f\", \"strict\": true}}]"),
                               GUIDE(session.model, BUDGET(1000))};
    for (size_t i = 0; i < 2; i++) {
        voltaic_request_options options = sampled(60, i);
        const struct outcome *want = run_one(&session, fixture_tokens(9), 9, options);
        options.guide = guides[i];
        const struct outcome *got = run_one(&session, fixture_tokens(9), 9, options);
        expect_same_outcome(got, want);
        assert_string_equal(got->text, want->text);
        voltaic_guide_close(guides[i]);
    }
    stop(&session);
}

CASE(ON_BOTH, biases_add_up_and_ban)
{
    struct session session = START(QWEN2, device, .n_context = 256);
    voltaic_request_options options = greedy(4);
    options.biases = (voltaic_bias[]){{'b', 60}, {'a', 100}, {'c', 1000}, {'b', 60}, {'c', -INFINITY}};
    options.n_biases = 5;
    const struct outcome *outcome = run_one(&session, fixture_tokens(3), 3, options);
    assert_string_equal(outcome->text, "bbbb");
    assert_true(outcome->logprobs[0] < -1); /* the model's own */
    stop(&session);
}

CASE(ON_BOTH, no_bias_brings_back_a_token_that_the_file_suppresses)
{
    struct session plain = START(QWEN2, device, .n_context = 256);
    int32_t favourite = run_one(&plain, fixture_tokens(3), 3, greedy(1))->tokens[0];
    stop(&plain);
    struct edit *edit = edit_fixture(QWEN2->name);
    set_integers(edit, "tokenizer.ggml.suppress_tokens", (int32_t[]){favourite, 'a', -1, 9999}, 4);
    struct session session = start(edited(edit), device, (struct setup){.n_context = 256});
    voltaic_request_options options = greedy(4);
    assert_int_not_equal(run_one(&session, fixture_tokens(3), 3, options)->tokens[0], favourite);
    options.biases = (voltaic_bias[]){{'a', 1000}, {'b', 100}};
    options.n_biases = 2;
    assert_string_equal(run_one(&session, fixture_tokens(3), 3, options)->text, "bbbb");
    options.n_biases = VOLTAIC_MAX_BIASES;
    REFUSED(voltaic_submit(session.context, fixture_tokens(1), 1, &options, &(voltaic_request){0}, &error),
            VOLTAIC_ERROR_LIMIT, "limit of 1022");
    stop(&session);
}

CASE(ON_BOTH, a_request_whose_biases_ban_all_that_its_grammar_allows_fails_alone)
{
    struct session session = START(QWEN2, device, .n_context = 256, .n_parallel = 2);
    voltaic_guide *guide = GUIDE(session.model, .regex = "x[yz]x");
    struct outcome *outcomes = temporary(2 * sizeof *outcomes);
    for (int i = 0; i < 2; i++) {
        voltaic_request_options options = guided(guide, 3, 0);
        options.biases = (voltaic_bias[]){{FIXTURE_END, -INFINITY}, {'y', -INFINITY}, {'z', -INFINITY}};
        options.n_biases = 3 - i;
        submit(&session, &outcomes[i], fixture_tokens(3), 3, options);
    }
    run_all(&session, outcomes, 2);
    assert_int_equal(outcomes[0].failure.status, VOLTAIC_ERROR_ARGUMENT);
    expect_phrase(outcomes[0].failure.message, "place 2 of the reply: biases or ignore_eos ban all");
    assert_string_equal(outcomes[0].text, "x");
    assert_string_equal(outcomes[1].text, "xzx");
    assert_int_equal(outcomes[1].finish, VOLTAIC_FINISH_STOP); /* with its last token, and no end token */
    voltaic_guide_close(guide);
    stop(&session);
}

CASE(ON_CPU, a_constrained_reply_that_is_cut_off_says_length)
{
    struct session session = START(QWEN2, device, .n_context = 256);
    for (int is_chat = 0; is_chat < 2; is_chat++) {
        voltaic_guide *guide = GUIDE(session.model, .regex = "ab;cd", .is_chat = is_chat);
        voltaic_request_options options = guided(guide, 4, 0);
        assert_int_equal(run_one(&session, fixture_tokens(3), 3, options)->finish, VOLTAIC_FINISH_LENGTH);
        options = guided(guide, 9, 0);
        options.stops = (const char *[]){";"};
        options.n_stops = 1;
        const struct outcome *outcome = run_one(&session, fixture_tokens(3), 3, options);
        assert_string_equal(outcome->text, "ab");
        assert_int_equal(outcome->finish, VOLTAIC_FINISH_LENGTH);
        voltaic_guide_close(guide);
    }
    stop(&session);
}

/* ---- Chats, by a model that finds all tokens equally likely ---- */

struct chat_reply {
    char reasoning[8192], text[8192], arguments[8192], last_call[8192];
    int32_t n_calls, n_whole_calls, n_tokens, closed_at, finish;
};

static int32_t note_parts(void *user, const voltaic_event *event)
{
    struct chat_reply *reply = user;
    for (size_t i = 0; i < event->n_parts; i++) {
        const voltaic_part *part = &event->parts[i];
        char *sum = part->kind == VOLTAIC_PART_REASONING ? reply->reasoning
                    : part->kind == VOLTAIC_PART_TEXT    ? reply->text
                                                         : reply->arguments;
        assert_true(strlen(sum) + part->n_bytes < sizeof reply->text);
        strncat(sum, part->text, part->n_bytes);
        reply->n_calls += part->kind == VOLTAIC_PART_CALL;
        reply->n_whole_calls += part->kind == VOLTAIC_PART_CALL_END;
        if (part->kind == VOLTAIC_PART_CALL_END && !strncmp(sum, "record", strlen("record")))
            expect_record(sum + strlen("record"));
        else if (part->kind == VOLTAIC_PART_CALL_END && !strncmp(sum, "now", strlen("now")))
            assert_int_equal(sum[strspn(sum, "now{ \n\t")], '}');
        if (part->kind == VOLTAIC_PART_CALL_END) {
            memcpy(reply->last_call, sum, sizeof reply->last_call);
            *sum = '\0';
        }
    }
    if (!reply->closed_at && (event->token == RECITER_END_THINK || event->token == RECITER_BRACKET_END_THINK))
        reply->closed_at = event->n_generated;
    reply->n_tokens = event->n_generated;
    reply->finish = event->finish;
    return 0;
}

/* `bias` goes to every marker but the end tokens. A NUL would end the strings here. */
static const struct chat_reply *chat(const struct session *session, const char *prompt,
                                     const voltaic_guide *guide, uint64_t seed, float bias)
{
    voltaic_bias biases[RECITER_LATER_ENDS - RECITER_END] = {{0, -INFINITY}};
    for (int32_t i = 1; i < (int32_t)COUNT(biases); i++)
        biases[i] = (voltaic_bias){RECITER_END + i, bias};
    voltaic_request_options options = guided(guide, 1500, seed);
    options.top_k = 0;
    options.top_p = 1;
    options.min_p = 0;
    options.biases = biases;
    options.n_biases = COUNT(biases);
    struct chat_reply *reply = temporary(sizeof *reply);
    OK(voltaic_generate(session->context, prompt, strlen(prompt), VOLTAIC_PARSE_SPECIAL, &options, note_parts,
                        reply, &error));
    return reply;
}

static const char strict_tools[] =
    "[{\"function\": {\"name\": \"now\", \"strict\": true}}, "
    "{\"function\": {\"name\": \"record\", \"strict\": true, \"parameters\": " RECORD "}}]";

#define HEADER "<|start|>assistant"

/* Each template has a prompt that opens the reasoning, and one that does not. */
static const char *const formats[][3] = {{QWEN_TAGS, "a<think>\n", "a"},
                                         {QWEN_JSON, "a<think>\n", "a"},
                                         {MISTRAL_IDS, "a[THINK]", "a"},
                                         {MISTRAL, "a[THINK]", "a"},
                                         {MISTRAL_LIST, "a[THINK]", "a"},
                                         {LLAMA_3, "a<think>\n", "a"},
                                         {GLM, "a<think>", "a"},
                                         {DEEPSEEK, "a<think>", "a"},
                                         {DEEPSEEK_V3_1, "a<think>", "a"},
                                         {GEMMA_4, "a<|channel>thought\n", "a"},
                                         {GPT_OSS, HEADER "<|channel|>analysis<|message|>", HEADER},
                                         {MUSE, HEADER " to=self<|message|>", HEADER}};

CASE(ON_BOTH | HEAVY, required_calls_are_whole_and_valid_in_every_format)
{
    struct session session = start(open_uniform(), device, (struct setup){.n_context = 2048});
    for (size_t f = 0; f < COUNT(formats); f++)
        for (int way = 0; way < 4; way++) {
            voltaic_guide *guide =
                GUIDE(session.model, .is_chat = 1, .chat_template = formats[f][0], .tools = strict_tools,
                      BUDGET(20), .requires_call = 1, .required_tool = way == 1 ? "record" : NULL,
                      .single_call = way == 1, .whole_calls = way % 2);
            const struct chat_reply *reply = chat(&session, formats[f][1 + (way < 2)], guide, f * 4 + way, 0);
            assert_int_equal(reply->finish, VOLTAIC_FINISH_STOP);
            assert_in_range(reply->n_calls, 1, way == 1 ? 1 : 100);
            assert_int_equal(reply->n_whole_calls, reply->n_calls);
            assert_string_equal(reply->text, "");
            voltaic_guide_close(guide);
        }
    stop(&session);
}

/* The fixture has no token for any marker, so a model must spell each. */
CASE(ON_CPU | HEAVY, a_schema_binds_the_answer_in_every_format_and_vocabulary)
{
    for (int i = 0; i < 2; i++) {
        struct session session =
            start(i ? open_fixture(QWEN2) : open_uniform(), device, (struct setup){.n_context = 2048});
        for (size_t f = 0; f < COUNT(formats); f++)
            for (int way = 0; way < 4; way++) {
                voltaic_guide *guide =
                    GUIDE(session.model, .is_chat = 1, .chat_template = formats[f][0], .json_schema = RECORD,
                          BUDGET(9), .tools = way < 2 ? NULL : strict_tools,
                          .required_tool = way < 2 ? NULL : "record", .single_call = 1);
                const struct chat_reply *reply =
                    chat(&session, formats[f][1 + way % 2], guide, f * 4 + way, 0);
                assert_int_equal(reply->finish, VOLTAIC_FINISH_STOP);
                assert_int_equal(reply->n_whole_calls, way >= 2);
                if (way < 2)
                    expect_record(reply->text);
                voltaic_guide_close(guide);
            }
        stop(&session);
    }
}

CASE(ON_CPU | HEAVY, keys_that_a_schema_does_not_list_are_read_back_in_every_format)
{
    static const char tools[] =
        "[{\"function\": {\"name\": \"f\", \"strict\": true, \"parameters\": {\"minProperties\": 1, "
        "\"maxProperties\": 2, "
        "\"propertyNames\": {\"pattern\": \"^[ -~]{1,3}$\"}, \"additionalProperties\": {\"type\": "
        "[\"string\", \"null\"], \"maxLength\": 3}}}}]";
    struct session session = start(open_uniform(), device, (struct setup){.n_context = 2048});
    for (size_t f = 0; f < COUNT(formats); f++) {
        voltaic_guide *guide = GUIDE(session.model, .is_chat = 1, .chat_template = formats[f][0],
                                     .tools = tools, BUDGET(0), .requires_call = 1, .single_call = 1);
        for (int seed = 0; seed < 10; seed++) {
            const char *call = chat(&session, formats[f][2], guide, seed, 0)->last_call;
            json_t *arguments = json_loads(call + strlen("f"), JSON_ALLOW_NUL, NULL);
            if (!json_object_size(arguments))
                fail_msg("format %zu gave %s", f, call);
            json_decref(arguments);
        }
        voltaic_guide_close(guide);
    }
    stop(&session);
}

#define MEMBERS(listed)                                                                                      \
    "[{\"function\": {\"name\": \"f\", \"strict\": true, \"parameters\": {\"const\": {" listed "}}}}]"

CASE(ON_CPU, gemma_is_held_to_the_order_of_keys_that_its_template_shows)
{
    struct session session = start(open_uniform(), device, (struct setup){.n_context = 2048});
    voltaic_guide *guide =
        GUIDE(session.model, .is_chat = 1, .chat_template = GEMMA_4, .requires_call = 1, .single_call = 1,
              .tools = MEMBERS("\"z\": \"\\\"\", \"B\": {\"y\": 1, \"x\": []}, \"a:\": null"));
    const char *text = chat(&session, "<channel|>", guide, 0, 0)->last_call;
    assert_string_equal(text, "f{\"a:\": null, \"B\": {\"x\": [], \"y\": 1}, \"z\": \"\\\"\"}");
    voltaic_guide_close(guide);
    stop(&session);
}

/* Draft 7 ignores what stands beside the reference. */
CASE(ON_CPU, arguments_are_an_object_whatever_else_their_schema_allows)
{
    struct session session = start(open_uniform(), device, (struct setup){.n_context = 2048});
    voltaic_guide *guide = GUIDE(session.model, .is_chat = 1, .chat_template = QWEN_JSON, BUDGET(0),
                                 .requires_call = 1, .single_call = 1,
                                 .tools = "[{\"function\": {\"name\": \"now\", \"parameters\": {\"$ref\": "
                                          "\"#/a\", \"a\": {\"enum\": [1, 2, {}]}, "
                                          "\"$schema\": \"http://json-schema.org/draft-07/schema#\"}}}]");
    for (int seed = 0; seed < 8; seed++)
        assert_int_equal(chat(&session, "a", guide, seed, 0)->n_whole_calls, 1);
    voltaic_guide_close(guide);
    stop(&session);
}

CASE(ON_CPU | HEAVY, a_call_to_a_strict_tool_is_valid_wherever_it_begins)
{
    struct session session = start(open_uniform(), device, (struct setup){.n_context = 2048});
    for (size_t f = 0; f < COUNT(formats); f++) {
        voltaic_guide *guide = GUIDE(session.model, .is_chat = 1, .chat_template = formats[f][0],
                                     .tools = strict_tools, .single_call = 1);
        int n_calls = 0;
        for (int seed = 0; seed < 6 || !n_calls; seed++) {
            const struct chat_reply *reply = chat(&session, formats[f][1 + seed % 2], guide, seed, 4);
            assert_true(reply->finish == VOLTAIC_FINISH_LENGTH || reply->n_whole_calls == reply->n_calls);
            n_calls += reply->n_whole_calls;
            assert_true(seed < 60);
        }
        voltaic_guide_close(guide);
    }
    stop(&session);
}

CASE(ON_BOTH, the_answer_follows_reasoning_that_its_budget_has_closed)
{
    struct session plain =
        start(open_uniform(), device, (struct setup){.n_context = 2048, .drafters = "none"});
    struct session drafting = start(open_uniform(), device, (struct setup){.n_context = 2048});
    for (size_t f = 1; f < 3; f++)
        for (int32_t budget = 0; budget < 12; budget += 5) {
            const struct chat_reply *replies[2];
            for (int i = 0; i < 2; i++) {
                const struct session *session = i ? &drafting : &plain;
                voltaic_guide *guide = GUIDE(session->model, .is_chat = 1, .chat_template = formats[f][0],
                                             .json_schema = RECORD, BUDGET(budget));
                replies[i] = chat(session, formats[f][1], guide, budget, -20);
                voltaic_guide_close(guide);
            }
            assert_in_range(replies[0]->closed_at, budget + 1, budget + 4); /* a character is never split */
            assert_int_equal(replies[0]->finish, VOLTAIC_FINISH_STOP);
            expect_record(replies[0]->text);
            assert_memory_equal(replies[1], replies[0], sizeof **replies);
        }
    stop(&plain);
    stop(&drafting);
}

/* The first two patterns could match the marker, or the line feeds after the reasoning. */
CASE(ON_CPU, a_model_may_open_its_own_reasoning_before_a_constrained_answer)
{
    static const char *const patterns[] = {"[<a-z>]{9}", "\n\n[a-z]{7}", " [a-z]{7} "};
    struct session session = start(open_uniform(), device, (struct setup){.n_context = 2048});
    for (size_t i = 0; i < COUNT(patterns); i++) {
        voltaic_guide *guide =
            GUIDE(session.model, .is_chat = 1, .chat_template = QWEN_JSON, .regex = patterns[i], BUDGET(30));
        int n_reasoned = 0;
        for (int seed = 0; seed < 8; seed++) {
            const struct chat_reply *reply = chat(&session, "a", guide, seed, 3);
            assert_int_equal(reply->finish, VOLTAIC_FINISH_STOP);
            assert_int_equal(strlen(reply->text), 9);
            n_reasoned += reply->closed_at > 0;
        }
        assert_true(n_reasoned > 0);
        assert_string_equal(chat(&session, "a<think>\n\n</think>\n\n", guide, 0, 9)->reasoning, "");
        voltaic_guide_close(guide);
    }
    stop(&session);
}

/* ---- Refusals ---- */

#define TOOL(name, rest) "{\"function\": {\"name\": \"" name "\", " rest "}}"
#define UNIQUE "\"parameters\": {\"properties\": {\"a\": {\"type\": \"array\", \"uniqueItems\": true}}}"
#define CHAT(template) .is_chat = 1, .chat_template = (template)

#define IMPOSSIBLE "\"parameters\": {\"properties\": {\"a\": {\"enum\": []}}, \"required\": [\"a\"]}"

CASE(ON_HOST, what_a_guide_cannot_enforce_is_refused_by_name)
{
    voltaic_model *model = open_fixture(QWEN2);
    REFUSED(TRY_GUIDE(model, .json_schema = "{\n]"), VOLTAIC_ERROR_ARGUMENT, "not valid JSON at line 2");
    REFUSED(TRY_GUIDE(model, .json_schema = "{\"not\": {\"type\": \"null\"}}"), VOLTAIC_ERROR_UNSUPPORTED,
            "not");
    REFUSED(TRY_GUIDE(model, .json_schema = "{}", .regex = "a"), VOLTAIC_ERROR_ARGUMENT, "only one of");
    REFUSED(TRY_GUIDE(model, BUDGET(-2)), VOLTAIC_ERROR_ARGUMENT, "reasoning_budget is -2");
    REFUSED(TRY_GUIDE(model, .tools = strict_tools), VOLTAIC_ERROR_ARGUMENT, "is_chat");
    REFUSED(TRY_GUIDE(model, CHAT(QWEN_JSON), .requires_call = 1), VOLTAIC_ERROR_ARGUMENT, "must be given");
    REFUSED(TRY_GUIDE(model, CHAT(QWEN_JSON), .tools = "[{}]"), VOLTAIC_ERROR_ARGUMENT, "tools[0]");
    REFUSED(TRY_GUIDE(model, CHAT(QWEN_JSON), .tools = strict_tools, .required_tool = "x"),
            VOLTAIC_ERROR_ARGUMENT, "no \"x\"");
    REFUSED(TRY_GUIDE(model, CHAT("plain"), .tools = strict_tools), VOLTAIC_ERROR_UNSUPPORTED,
            "how this chat");
    REFUSED(TRY_GUIDE(model, CHAT(QWEN_JSON), .tools = strict_tools, .regex = "a"), VOLTAIC_ERROR_UNSUPPORTED,
            "regular expression");
    REFUSED(TRY_GUIDE(model, CHAT(LLAMA_3), .tools = strict_tools, .json_schema = "{}"),
            VOLTAIC_ERROR_UNSUPPORTED, "bare JSON");
    REFUSED(TRY_GUIDE(model, CHAT(QWEN_TAGS), .tools = "[" TOOL("a>b", "\"strict\": true") "]"),
            VOLTAIC_ERROR_UNSUPPORTED, "a name like this");
    REFUSED(TRY_GUIDE(model, CHAT(MUSE), .tools = "[" TOOL("user", "\"strict\": true") "]"),
            VOLTAIC_ERROR_UNSUPPORTED, "a name like this");
    REFUSED(TRY_GUIDE(model, CHAT(GPT_OSS), .tools = "[" TOOL("a b", "\"strict\": true") "]"),
            VOLTAIC_ERROR_UNSUPPORTED, "a name like this");
    REFUSED(TRY_GUIDE(model, CHAT(QWEN_TAGS),
                      .tools = "[" TOOL("f", "\"strict\": true") "," TOOL("f", UNIQUE) "]"),
            VOLTAIC_ERROR_ARGUMENT, "two tools");
    REFUSED(TRY_GUIDE(model, CHAT(QWEN_JSON), .tools = "[" TOOL("f", "\"strict\": true, " UNIQUE) "]"),
            VOLTAIC_ERROR_UNSUPPORTED, "uniqueItems");
    expect_phrase(error.message, "tool \"f\": ");
    REFUSED(TRY_GUIDE(model, CHAT(QWEN_JSON),
                      .tools = "[" TOOL("f", "\"strict\": true") "," TOOL(
                          "g", "\"strict\": true, " IMPOSSIBLE) "]"),
            VOLTAIC_ERROR_ARGUMENT, "tool \"g\": no reply can meet");
    REFUSED(TRY_GUIDE(model, CHAT(QWEN_JSON), .tools = strict_tools, .json_schema = "false"),
            VOLTAIC_ERROR_ARGUMENT, "no reply can meet");
    voltaic_model_close(model);
}

CASE(ON_HOST, no_keyword_of_a_tool_that_is_not_strict_is_refused)
{
    static const char *const lists[] = {
        "[" TOOL("a", UNIQUE) "," TOOL("b", "\"strict\": true") "]",
        "[" TOOL("a", UNIQUE) "," TOOL("b", UNIQUE) "," TOOL("c", UNIQUE) "," TOOL("d", UNIQUE) "," TOOL(
            "e", UNIQUE) "]",
        "[" TOOL("a", "\"parameters\": 5") "]", "[" TOOL("a", "\"parameters\": {\"$ref\": \"#/absent\"}") "]",
        "[" TOOL("a", "\"parameters\": {\"required\": [\"a\"], \"additionalProperties\": false}") "]"};
    voltaic_model *model = open_fixture(QWEN2);
    for (size_t i = 0; i < 2 * COUNT(lists); i++)
        voltaic_guide_close(GUIDE(model, CHAT(formats[i % 2][0]), .tools = lists[i / 2], .requires_call = 1));
    voltaic_model_close(model);
}

CASE(ON_CPU, bad_biases_and_a_foreign_guide_are_refused)
{
    struct session session = START(QWEN2, device, .n_context = 64);
    voltaic_request_options options = greedy(1);
    voltaic_request request;
#define SUBMIT voltaic_submit(session.context, fixture_tokens(1), 1, &options, &request, &error)
    options.n_biases = 1;
    REFUSED(SUBMIT, VOLTAIC_ERROR_ARGUMENT, "biases is NULL");
    options.biases = &(voltaic_bias){301, 1};
    REFUSED(SUBMIT, VOLTAIC_ERROR_ARGUMENT, "ids are 0 to 300");
    options.biases = &(voltaic_bias){1, INFINITY};
    REFUSED(SUBMIT, VOLTAIC_ERROR_ARGUMENT, "the bias of token 1 is inf");
    options.n_biases = VOLTAIC_MAX_BIASES + 1;
    REFUSED(SUBMIT, VOLTAIC_ERROR_LIMIT, "limit of 1024");
    voltaic_model *other = open_fixture(QWEN2);
    voltaic_guide *guide = GUIDE(other, .is_chat = 1);
    options = guided(guide, 1, 0);
    REFUSED(SUBMIT, VOLTAIC_ERROR_ARGUMENT, "another model");
    voltaic_guide_close(guide);
    voltaic_model_close(other);
    stop(&session);
}
