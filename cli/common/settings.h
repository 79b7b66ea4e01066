/* What the command line asks for. */
#pragma once

#include "cli/common/console.h"

#include <limits.h>

struct settings;

/* Bits, so that a flag can name the commands that take it. */
enum {
    NO_COMMAND = 1,
    RUN = 2,
    SCORE = 4,
    TOKENIZE = 8,
    INFO = 16,
    BENCH = 32,
    DOCTOR = 64,
    BATCH = 128,
    CHAT = 256,
    SERVE = 512,
};

/* `model` is open, and not yet loaded. The doctor may have none, and then gets NULL for both. */
typedef enum outcome command_fn(const struct settings *settings, voltaic_model *model,
                                const voltaic_model_info *facts);

struct command {
    const char *name;
    unsigned bit;
    command_fn *execute;
    const char *usage, *summary;
};

enum { MAX_LIST_LENGTH = 64 };

struct count_list {
    int32_t values[MAX_LIST_LENGTH];
    size_t length;
};

struct adapter_choice {
    char *path;
    float strength;
};

struct shard {
    int32_t number, count; /* number is from 1 */
};

enum question { ASKS_NOTHING, ASKS_HELP, ASKS_VERSION, ASKS_DEVICES };
enum special_tokens { SPECIAL_BY_COMMAND, SPECIAL_PARSED, SPECIAL_AS_TEXT };

/* Switches are int32_t, like the library's, so that the table of flags sets both alike. */
struct settings {
    const struct command *command; /* NULL if none was named */
    int32_t question;              /* answered instead of running the command */

    const char *model_path, *prompt, *prompt_path;
    int32_t escape, special_tokens, no_bos, per_token;
    struct adapter_choice adapters[MAX_LIST_LENGTH];
    size_t n_adapters;

    voltaic_load_options load;
    voltaic_context_options context;
    voltaic_request_options request;
    voltaic_guide_options guide;
    const char *schema_path, *grammar_path;
    bool has_max_tokens, has_parallel, has_prefixes; /* -n, -np and --prefixes were given */
    const char *planned_command;                     /* whose plan info shows */
    int32_t n_threads, n_prefixes, budget_mib, n_offloaded_layers, expert_cache_mib;
    int32_t draft_depth; /* negative: it adapts */
    int32_t gpu_layers;  /* negative: all */
    int32_t main_card;
    const char *split_mode, *flash_attention;
    int64_t seed; /* negative: random */

    /* What the library's options point to. */
    float split[MAX_LIST_LENGTH];
    uint64_t assumed_cards[MAX_LIST_LENGTH];
    char lone_device[16];
    char *stops[MAX_LIST_LENGTH];
    voltaic_bias biases[VOLTAIC_MAX_BIASES];
    char *selectors, *constraint_source;

    const char *prompt_cache_path;
    int32_t prompt_cache_is_read_only;

    struct {
        const char *model, *file, *token;
        int32_t is_offline;
        char path[PATH_MAX]; /* in the cache; model_path then points here */
    } hub;

    struct {
        const char *path, *source, *kwargs, *reasoning, *effort;
    } chat_template;

    struct {
        const char *system, *system_path, *messages_path;
        int32_t print_prompt;
    } chat;

    int32_t report;
    const char *report_path;
    const char *doctor_format;

    struct {
        struct count_list prompt_lengths, generation_lengths, depths;
        int32_t repetitions, no_warmup;
        const char *format;
    } bench;

    struct {
        const char *input_path, *output_path, *state_folder, *pooling;
        struct shard shard;
    } batch;

    struct {
        const char *host, *key_path, *alias;
        char *api_keys, *origins, *hosts;
        int32_t port, timeout_seconds, ping_seconds, max_queue, max_connections;
        int32_t has_page, logs_requests;
    } serve;
};
