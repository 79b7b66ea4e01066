/* Turns the command line into settings, by the table of flags. */
#include "cli/api/text.h"
#include "cli/args/flags.h"
#include "cli/args/foreign.h"
#include "cli/common/prompt.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH_SEQUENCES = 32, SERVE_SEQUENCES = 8 };
enum { SHARED_CONTEXT = 32768, MAX_DEFAULT_PREFIXES = 32 }; /* a chat that takes turns with others uses two */

/* One use of a flag. */
struct argument {
    const struct flag *flag;
    const char *spelling, *value;
};

/* ---- Values ---- */

/* Reads the number that fills the first `length` bytes of `text`. */
static bool read_integer(int64_t *number, const char *text, size_t length, int64_t min, int64_t max)
{
    char *end;
    errno = 0;
    *number = strtoll(text, &end, 10);
    return length && end == text + length && !errno && *number >= min && *number <= max;
}

static bool read_real(float *number, const char *text, size_t length, double min, double max)
{
    char *end;
    double exact = strtod(text, &end);
    if (!length || end != text + length || !(exact >= min && exact <= max))
        return false;
    *number = (float)exact;
    return true;
}

static enum outcome expected(struct argument argument, const char *what)
{
    return complain(MISUSED, "%s takes %s, not '%s'", argument.spelling, what, argument.value);
}

static enum outcome expected_range(struct argument argument, const char *what)
{
    return complain(MISUSED, "%s takes %s from %.10g to %.10g, not '%s'", argument.spelling, what,
                    argument.flag->min, argument.flag->max, argument.value);
}

static enum outcome too_many(struct argument argument)
{
    return complain(MISUSED, "%s takes at most %d values", argument.spelling, MAX_LIST_LENGTH);
}

static enum outcome set_integer(int32_t *field, struct argument argument)
{
    int64_t number;
    if (!read_integer(&number, argument.value, strlen(argument.value), (int64_t)argument.flag->min,
                      (int64_t)argument.flag->max))
        return expected_range(argument, "a whole number");
    *field = (int32_t)number;
    return SUCCEEDED;
}

static enum outcome extend_list(struct count_list *list, struct argument argument)
{
    for (const char *item = argument.value;; item++) {
        size_t length = strcspn(item, ",");
        int64_t number;
        if (!read_integer(&number, item, length, (int64_t)argument.flag->min, (int64_t)argument.flag->max))
            return expected_range(argument, "a comma-separated list of whole numbers");
        if (list->length == MAX_LIST_LENGTH)
            return too_many(argument);
        list->values[list->length++] = (int32_t)number;
        item += length;
        if (!*item)
            return SUCCEEDED;
    }
}

static enum outcome set_split(struct settings *settings, struct argument argument)
{
    size_t n_shares = 0;
    for (const char *item = argument.value;; item++) {
        size_t length = strcspn(item, ",/"); /* llama-bench separates shares with slashes */
        if (n_shares == MAX_LIST_LENGTH)
            return too_many(argument);
        if (!read_real(&settings->split[n_shares++], item, length, 0, 1e30))
            return expected(argument, "a list of shares such as 3,1");
        item += length;
        if (!*item)
            break;
    }
    settings->load.split = settings->split;
    settings->load.n_split = n_shares;
    return SUCCEEDED;
}

static enum outcome assume_cards(struct settings *settings, struct argument argument)
{
    settings->load.assumed_cards = settings->assumed_cards;
    for (const char *item = argument.value;; item++) {
        size_t length = strcspn(item, ",");
        float gib;
        if (!read_real(&gib, item, length, argument.flag->min, argument.flag->max))
            return expected_range(argument, "a list such as 16,16,12, in GiB");
        if (settings->load.n_assumed_cards == MAX_LIST_LENGTH)
            return too_many(argument);
        settings->assumed_cards[settings->load.n_assumed_cards++] = (uint64_t)((double)gib * (1 << 30));
        item += length;
        if (!*item)
            return SUCCEEDED;
    }
}

static enum outcome set_shard(struct shard *shard, struct argument argument)
{
    const char *text = argument.value, *slash = strchr(text, '/');
    int64_t number, count;
    if (!slash || !read_integer(&count, slash + 1, strlen(slash + 1), 1, INT32_MAX) ||
        !read_integer(&number, text, (size_t)(slash - text), 1, count))
        return expected(argument, "K/N, with K from 1 to N");
    *shard = (struct shard){(int32_t)number, (int32_t)count};
    return SUCCEEDED;
}

static enum outcome add_adapters(struct settings *settings, struct argument argument)
{
    for (const char *item = argument.value;; item++) {
        const char *end = strchrnul(item, ',');
        bool is_scaled = argument.flag->kind == FLAG_SCALED_ADAPTERS;
        const char *path_end = is_scaled ? memrchr(item, ':', (size_t)(end - item)) : end;
        float strength = 1;
        if (!path_end || path_end == item ||
            (is_scaled && !read_real(&strength, path_end + 1, (size_t)(end - path_end - 1), -1e30, 1e30)))
            return expected(argument,
                            is_scaled ? "files with strengths, such as a.gguf:0.5" : "files' names");
        if (settings->n_adapters == MAX_LIST_LENGTH)
            return too_many(argument);
        char *path = strndup(item, (size_t)(path_end - item));
        if (!path)
            return out_of_memory();
        settings->adapters[settings->n_adapters++] = (struct adapter_choice){path, strength};
        item = end;
        if (!*item)
            return SUCCEEDED;
    }
}

static enum outcome add_stop(struct settings *settings, struct argument argument)
{
    if (!*argument.value)
        return expected(argument, "at least one character");
    if (settings->request.n_stops == MAX_LIST_LENGTH)
        return too_many(argument);
    char *stop = strdup(argument.value);
    if (!stop)
        return out_of_memory();
    settings->stops[settings->request.n_stops++] = stop;
    return SUCCEEDED;
}

static enum outcome add_bias(struct settings *settings, struct argument argument)
{
    size_t n_digits = strspn(argument.value, "0123456789");
    const char *amount = argument.value + n_digits;
    int64_t token;
    float value;
    if (!read_integer(&token, argument.value, n_digits, 0, INT32_MAX) || (*amount != '+' && *amount != '-') ||
        !read_real(&value, amount, strlen(amount), -INFINITY, 1e30))
        return expected(argument, "a token's id and a signed number, such as 15043+1.5 or 15043-inf");
    if (settings->request.n_biases == VOLTAIC_MAX_BIASES)
        return complain(MISUSED, "%s takes at most %d values", argument.spelling, VOLTAIC_MAX_BIASES);
    settings->biases[settings->request.n_biases++] =
        (voltaic_bias){(voltaic_token)token, value < -1e30F ? -INFINITY : value};
    settings->request.biases = settings->biases;
    return SUCCEEDED;
}

static enum outcome add_words(char **list, const char *separator, const char *words)
{
    char *joined;
    if (asprintf(&joined, "%s%s%s", *list ? *list : "", *list ? separator : "", words) < 0)
        return out_of_memory();
    free(*list);
    *list = joined;
    return SUCCEEDED;
}

static enum outcome add_selector(struct settings *settings, const char *name, size_t name_length,
                                 const char *value)
{
    const voltaic_selector *selector;
    for (int32_t i = 0; (selector = voltaic_selector_at(i)); i++)
        if (strlen(selector->name) == name_length && !memcmp(selector->name, name, name_length))
            break;
    if (!selector)
        return complain(MISUSED, "unknown selector '%.*s'; 'voltaic %s --help' lists them", (int)name_length,
                        name, settings->command ? settings->command->name : "COMMAND");
    if (!is_among(value, selector->values))
        return complain(MISUSED, "%s takes %s, not '%s'", selector->name, selector->values, value);

    return add_words(&settings->selectors, ",", selector->name) ? FAILED
                                                                : add_words(&settings->selectors, "=", value);
}

static enum outcome set_gpu_layers(struct settings *settings, struct argument argument)
{
    int64_t number = -1;
    if (!is_among(argument.value, "all|auto") &&
        !read_integer(&number, argument.value, strlen(argument.value), -2, INT32_MAX))
        return expected(argument, "a number of layers or 'all'");
    settings->gpu_layers = (int32_t)number;
    return SUCCEEDED;
}

static enum outcome apply_value(struct settings *settings, struct argument argument)
{
    const struct flag *flag = argument.flag;
    const char *value = argument.value;
    void *field = (char *)settings + flag->offset;

    switch (flag->kind) {
    case FLAG_ONLY_CHOICE:
        if (!is_among(value, flag->value_name))
            return complain(MISUSED, "%s %s is not supported: %s", argument.spelling, value, flag->help);
        /* fall through */
    case FLAG_CHOICE:
        if (!is_among(value, flag->value_name))
            return expected(argument, flag->value_name);
        /* fall through */
    case FLAG_TEXT:
        *(const char **)field = value;
        break;
    case FLAG_WORDS:
        return add_words(field, ",", value);
    case FLAG_INTEGER:
        settings->has_max_tokens |= field == &settings->request.max_tokens;
        settings->has_parallel |= field == &settings->context.n_parallel;
        settings->has_prefixes |= field == &settings->n_prefixes;
        return set_integer(field, argument);
    case FLAG_REAL:
        if (!read_real(field, value, strlen(value), flag->min, flag->max))
            return expected_range(argument, "a number");
        break;
    case FLAG_LIST:
        return extend_list(field, argument);
    case FLAG_ADAPTERS:
    case FLAG_SCALED_ADAPTERS:
        return add_adapters(settings, argument);
    case FLAG_SEED:
        if (!read_integer(&settings->seed, value, strlen(value), -1, INT64_MAX))
            return expected(argument, "a whole number from -1 to 9223372036854775807");
        break;
    case FLAG_STOP:
        return add_stop(settings, argument);
    case FLAG_BIAS:
        return add_bias(settings, argument);
    case FLAG_SHARD:
        return set_shard(&settings->batch.shard, argument);
    case FLAG_SPLIT:
        return set_split(settings, argument);
    case FLAG_CARDS:
        return assume_cards(settings, argument);
    case FLAG_ROUTE:
        return add_selector(settings, "route", strlen("route"), value);
    case FLAG_SELECTOR: {
        const char *equals = strchr(value, '=');
        if (!equals)
            return expected(argument, flag->value_name);
        return add_selector(settings, value, (size_t)(equals - value), equals + 1);
    }
    case FLAG_GPU_LAYERS:
        return set_gpu_layers(settings, argument);
    case FLAG_SWITCH: /* these have no value */
    case FLAG_HEADING:
        break;
    }
    return SUCCEEDED;
}

/* ---- Flags ---- */

static const char *without_dashes(const char *word)
{
    return word + (word[0] == '-') + (word[0] == '-' && word[1] == '-');
}

/* The flag that `name` spells in full: one that the command takes, if there is a choice. */
static struct argument identify(const struct command *command, const char *name)
{
    struct argument found = {0};
    for (const struct flag *flag = flags; flag < flags + n_flags; flag++)
        for (int i = 0; i < MAX_SPELLINGS && flag->spellings[i]; i++)
            if (!strcmp(without_dashes(flag->spellings[i]), without_dashes(name)) &&
                (!found.flag || takes_flag(command, flag)))
                found = (struct argument){flag, flag->spellings[i], ""};
    return found;
}

/* The command line, from the flag at hand on. getopt would take abbreviations, and so read llama.cpp's -i as
 * --ignore-eos. Nor can it take underscores for hyphens, as llama.cpp does. */
struct words {
    char **next;
    char name[64];
    const char *attached; /* the value after '=', or NULL */
};

static void take_name(struct words *words)
{
    const char *word = *words->next++, *equals = strchr(word, '=');
    snprintf(words->name, sizeof words->name, "%.*s", (int)strcspn(word, "="), word);
    for (char *underscore = words->name; (underscore = strchr(underscore, '_'));)
        *underscore = '-';
    words->attached = equals ? equals + 1 : NULL;
}

static enum outcome take_value(const char **value, struct words *words, const char *spelling, bool has_value)
{
    *value = has_value && !words->attached && *words->next ? *words->next++ : words->attached;
    if (has_value == (*value != NULL))
        return SUCCEEDED;
    return complain(MISUSED, "%s %s", spelling, has_value ? "needs a value" : "takes no value");
}

static bool is_flag(const char *word)
{
    return word[0] == '-' && !isdigit((unsigned char)word[1]);
}

static enum outcome pass_foreign_flag(const struct foreign_flags *flag, struct words *words)
{
    const char *value;
    enum outcome outcome = take_value(&value, words, words->name, flag->has_value);
    if (outcome || !flag->reason || (flag->neutral && is_among(value, flag->neutral)))
        return outcome;
    return complain(MISUSED, "%s is not supported: %s", words->name, flag->reason);
}

static enum outcome refuse_flag(const struct command *command, struct argument argument, struct words *words)
{
    const char *word = words->next[-1];
    if (*words->next && !words->attached && !is_flag(*words->next)) /* its value, presumably */
        words->next++;
    if (!argument.flag)
        return complain(MISUSED, "unknown flag '%s'; see 'voltaic %s%s--help'", word,
                        command ? command->name : "", command ? " " : "");
    return command ? complain(MISUSED, "%s does not take %s", command->name, argument.spelling)
                   : complain(MISUSED, "name a command before %s; see 'voltaic --help'", word);
}

static enum outcome parse_next_flag(struct settings *settings, struct words *words)
{
    const struct command *command = settings->command;
    take_name(words);
    if (words->name[0] != '-')
        return complain(MISUSED, "unexpected argument '%s'; quote a value that holds spaces",
                        words->next[-1]);

    struct argument argument = identify(command, words->name);
    if (!argument.flag || !takes_flag(command, argument.flag)) {
        const struct foreign_flags *foreign = command ? find_foreign_flag(words->name) : NULL;
        return foreign ? pass_foreign_flag(foreign, words) : refuse_flag(command, argument, words);
    }
    void *field = (char *)settings + argument.flag->offset;
    if (field == &settings->flash_attention && !words->attached && (!*words->next || is_flag(*words->next)))
        words->attached = "on"; /* llama.cpp's -fa once had no value */
    enum outcome outcome = take_value(&argument.value, words, argument.spelling, argument.flag->value_name);
    if (argument.flag->kind == FLAG_SWITCH && !outcome)
        *(int32_t *)field = (int32_t)argument.flag->min;
    return outcome || !argument.value ? outcome : apply_value(settings, argument);
}

/* ---- The whole line ---- */

void settings_defaults(struct settings *settings, const struct command *command)
{
    *settings = (struct settings){.command = command,
                                  .batch = {.pooling = "model", .shard = {1, 1}},
                                  .draft_depth = -1,
                                  .gpu_layers = -1,
                                  .seed = -1,
                                  .bench = {.repetitions = 5, .format = "md"}};
    voltaic_load_defaults(&settings->load, sizeof settings->load);
    voltaic_context_defaults(&settings->context, sizeof settings->context);
    voltaic_request_defaults(&settings->request, sizeof settings->request);
    voltaic_guide_defaults(&settings->guide, sizeof settings->guide);
    settings->context.key_type = settings->context.value_type = "f16";
    settings->n_offloaded_layers = (int32_t)settings->load.n_offloaded_layers;
    settings->doctor_format = "text";
    settings->planned_command = "run";
    settings->chat_template.reasoning = "auto";

    /* A single prompt shares nothing, and should pay for no snapshots. */
    unsigned bit = command ? command->bit : NO_COMMAND;
    settings->n_prefixes = bit & (RUN | CHAT | SCORE | INFO) ? 0 : (int32_t)settings->context.n_prefixes;
    if (bit == BATCH) {
        settings->context.n_parallel = BATCH_SEQUENCES;
        settings->request.max_tokens = 16;
        settings->seed = 0;
    }
    if (bit == SERVE) {
        settings->context.n_parallel = SERVE_SEQUENCES;
        settings->request.max_tokens = 16;
        settings->serve.host = "127.0.0.1";
        settings->serve.port = 8080;
        settings->serve.timeout_seconds = 60;
        settings->serve.ping_seconds = 15;
        settings->serve.has_page = settings->serve.logs_requests = true;
        settings->serve.max_queue = 256;
        settings->serve.max_connections = 512;
    }
}

static void default_list(struct count_list *list, int32_t value)
{
    if (!list->length)
        list->values[list->length++] = value;
}

/* batch and serve have one context for many requests. The planner may change what no flag has set. */
static void suit_many_requests(struct settings *settings)
{
    const char *name = settings->command->bit == INFO ? settings->planned_command : settings->command->name;
    if (!is_among(name, "batch|serve"))
        return;
    voltaic_context_options *context = &settings->context;
    context->preferred_context = SHARED_CONTEXT;
    context->max_prefixes = MAX_DEFAULT_PREFIXES;
    if (!settings->has_prefixes)
        settings->n_prefixes = -1;
    if (!settings->has_parallel) {
        context->n_parallel = !strcmp(name, "batch") ? BATCH_SEQUENCES : SERVE_SEQUENCES;
        context->min_parallel = 1;
    }
}

/* As in llama.cpp, -mg counts among the devices of -dev, if that is given. */
static enum outcome keep_main_card(struct settings *settings)
{
    const char *list = settings->load.devices;
    for (int32_t i = 0; list && i < settings->main_card; i++) {
        list = strchr(list, ',');
        if (!list)
            return complain(MISUSED, "-mg %d is past the end of -dev's list", settings->main_card);
        list++;
    }
    if (list)
        snprintf(settings->lone_device, sizeof settings->lone_device, "%.*s", (int)strcspn(list, ","), list);
    else
        snprintf(settings->lone_device, sizeof settings->lone_device, "CUDA%d", settings->main_card);
    settings->load.devices = settings->lone_device;
    settings->load.split = NULL;
    return SUCCEEDED;
}

/* Checks what no single flag can show, and translates llama.cpp's special values into the library's. */
static enum outcome complete(struct settings *settings)
{
    if (!settings->command)
        return complain(MISUSED, "name a command; see 'voltaic --help'");
    if (!settings->model_path && !settings->hub.model && settings->command->bit != DOCTOR)
        return complain(MISUSED, "%s needs a model: -m FILE or -hf USER/REPO", settings->command->name);
    if (settings->model_path && settings->hub.model)
        return complain(MISUSED, "give the model with -m or with -hf, not both");
    if (settings->hub.file && !settings->hub.model)
        return complain(MISUSED, "-hff needs -hf USER/REPO");
    if (settings->prompt && settings->prompt_path)
        return complain(MISUSED, "give the text with -p or with -f, not both");
    if (settings->chat.messages_path && (settings->prompt || settings->prompt_path))
        return complain(MISUSED, "give one message with -p or -f, or all with --messages, not both");
    if (settings->chat.system && settings->chat.system_path)
        return complain(MISUSED, "give the system message with -sys or with -sysf, not both");
    const voltaic_guide_options *guide = &settings->guide;
    if (!!guide->json_schema + !!settings->schema_path + !!guide->regex + !!guide->grammar +
            !!settings->grammar_path >
        1)
        return complain(MISUSED,
                        "give only one of -j, --json-schema-file, --regex, --grammar and --grammar-file");
    if (settings->command->bit == BATCH && (!settings->batch.input_path || !settings->batch.output_path))
        return complain(MISUSED, "batch needs -i IN.jsonl and -o OUT.jsonl; either may be - for a stream");
    if (settings->prompt_cache_is_read_only && !settings->prompt_cache_path)
        return complain(MISUSED, "--prompt-cache-ro needs --prompt-cache FILE");
    if (settings->chat_template.source && settings->chat_template.path)
        return complain(MISUSED, "give --chat-template or --chat-template-file, not both");
    if (settings->chat_template.source && !strchr(settings->chat_template.source, '{'))
        return complain(MISUSED,
                        "--chat-template takes Jinja, since no templates are built in; leave it out for "
                        "the model's own");
    if (settings->context.n_parallel < 0) {
        settings->context.n_parallel = 1;
        settings->has_parallel = false;
    }
    suit_many_requests(settings);
    if (settings->prompt_cache_path && settings->command->bit & (RUN | CHAT))
        settings->n_prefixes = 1;
    if (settings->prompt_cache_path && !settings->n_prefixes)
        return complain(MISUSED, "--prompt-cache needs --prefixes to be 1 or more");
    settings->context.n_prefixes = settings->n_prefixes;

    for (size_t i = 0; settings->escape && i < settings->request.n_stops; i++) {
        char *stop = settings->stops[i];
        size_t length = unescape(stop, strlen(stop));
        stop[length] = '\0';
        if (strlen(stop) != length)
            return complain(MISUSED, "a stop string cannot hold a NUL");
    }
    settings->request.stops = (const char *const *)settings->stops;
    if (settings->request.max_tokens < 0)
        settings->request.max_tokens = -1;

    if (settings->load.devices && !strcmp(settings->load.devices, "none"))
        settings->load.devices = "CPU";
    if (settings->split_mode && !strcmp(settings->split_mode, "none") && keep_main_card(settings))
        return MISUSED;
    settings->load.n_threads = settings->n_threads < 0 ? 0 : settings->n_threads;
    settings->load.budget_bytes = (uint64_t)settings->budget_mib << 20;
    settings->load.n_offloaded_layers = settings->n_offloaded_layers;
    settings->context.expert_pool_bytes = (uint64_t)settings->expert_cache_mib << 20;
    settings->context.draft_depth = settings->draft_depth < 0 ? 0 : settings->draft_depth;
    if (!settings->draft_depth || settings->command->bit == SCORE)
        settings->context.drafters = "none";
    settings->load.selectors = settings->context.selectors = settings->selectors;
    settings->load.log = say_log_line;
    settings->context.time_operations = settings->report || settings->report_path;

    default_list(&settings->bench.prompt_lengths, 512);
    default_list(&settings->bench.generation_lengths, 128);
    default_list(&settings->bench.depths, 0);
    return SUCCEEDED;
}

enum outcome settings_parse(struct settings *settings, const struct command *commands, int argc, char **argv)
{
    settings_defaults(settings, NULL);
    struct words words = {.next = argv + (argc > 0)};
    if (argc > 1 && argv[1][0] != '-') {
        const struct command *command = commands;
        while (command->name && strcmp(command->name, argv[1]) != 0)
            command++;
        if (!command->name)
            return complain(MISUSED, "unknown command '%s'; see 'voltaic --help'", argv[1]);
        settings_defaults(settings, command);
        /* Nobody waits for a job's next token, and large steps are a little faster. */
        if (command->bit == BATCH && add_selector(settings, "short-steps", strlen("short-steps"), "off"))
            return FAILED;
        words.next++;
    }
    /* All of a command's bad flags are reported at once. */
    enum outcome outcome = SUCCEEDED;
    while (*words.next && !settings->question && (settings->command || !outcome)) {
        enum outcome own = parse_next_flag(settings, &words);
        outcome = outcome ? outcome : own;
    }
    return outcome || settings->question ? outcome : complete(settings);
}

void settings_free(struct settings *settings)
{
    for (size_t i = 0; i < settings->request.n_stops; i++)
        free(settings->stops[i]);
    for (size_t i = 0; i < settings->n_adapters; i++)
        free(settings->adapters[i].path);
    free(settings->selectors);
    free(settings->serve.api_keys);
    free(settings->serve.origins);
    free(settings->serve.hosts);
    free(settings->constraint_source);
}
