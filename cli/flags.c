#include "flags.h"

enum {
    READERS = RUN | SCORE | TOKENIZE, /* of a text */
    API_USERS = BATCH | SERVE,
    TEMPLATE_USERS = CHAT | API_USERS,
    SAMPLERS = RUN | CHAT | API_USERS,
    LOADERS = SAMPLERS | SCORE | BENCH, /* of the weights */
    PLANNERS = LOADERS | INFO,
    OPENERS = PLANNERS | TOKENIZE, /* of a model */
    ANYWHERE = OPENERS | DOCTOR | NO_COMMAND,
};

#define AT(field) .offset = offsetof(struct settings, field)
#define SWITCH(field, value) .kind = FLAG_SWITCH, AT(field), .min = (value)
#define TEXT(field) .kind = FLAG_TEXT, AT(field)
#define CHOICE(field) .kind = FLAG_CHOICE, AT(field)
#define INTEGER(field, low, high) .kind = FLAG_INTEGER, AT(field), .min = (low), .max = (high)
#define REAL(field, low, high) .kind = FLAG_REAL, AT(field), .min = (low), .max = (high)
#define LIST(field) .kind = FLAG_LIST, AT(field), .max = 1 << 24
#define HEADING(title)                                                                                       \
    {                                                                                                        \
        .kind = FLAG_HEADING, .help = (title)                                                                \
    }

/* clang-format off */
const struct flag flags[] = {
    HEADING("Input"),
    {{"-m", "--model"}, "FILE", OPENERS, "the GGUF file", TEXT(model_path)},
    {{"-p", "--prompt"}, "TEXT", READERS, "the text; with neither -p nor -f, standard input", TEXT(prompt)},
    {{"-f", "--file"}, "FILE", READERS, "a UTF-8 file that holds the text", TEXT(prompt_path)},
    {{"-p", "--prompt"}, "TEXT", CHAT, "the user's message; by default standard input, or a conversation",
     TEXT(prompt)},
    {{"-f", "--file"}, "FILE", CHAT, "a UTF-8 file that holds the message", TEXT(prompt_path)},
    {{"--messages"}, "FILE", CHAT, "a JSON array of OpenAI messages to reply to", TEXT(chat.messages_path)},
    {{"-sys", "--system-prompt"}, "TEXT", CHAT, "a system message to put first", TEXT(chat.system)},
    {{"-sysf", "--system-prompt-file"}, "FILE", CHAT, "a UTF-8 file that holds it", TEXT(chat.system_path)},
    {{"-i", "--input"}, "FILE", BATCH, "the requests, one JSON object a line; -: standard input",
     TEXT(batch.input_path)},
    {{"--shard"}, "K/N", BATCH, "run only the K-th of N shares of the lines, from 1", .kind = FLAG_SHARD},
    {{"-e", "--escape"}, NULL, READERS | CHAT, "unescape \\n \\r \\t \\' \\\" \\\\ \\xHH",
     SWITCH(escape, 1)},
    {{"--no-escape"}, NULL, READERS | CHAT, "keep backslashes (the default)", SWITCH(escape, 0)},
    {{"--parse-special"}, NULL, READERS, "read control tokens' spellings as tokens (the default in run)",
     SWITCH(special_tokens, SPECIAL_PARSED)},
    {{"--parse-special"}, NULL, API_USERS, "read control tokens' spellings as tokens (the default in prompts)",
     SWITCH(special_tokens, SPECIAL_PARSED)},
    {{"--no-parse-special"}, NULL, READERS | API_USERS, "read them as plain text (the default elsewhere)",
     SWITCH(special_tokens, SPECIAL_AS_TEXT)},

    HEADING("Chat template"),
    {{"--chat-template-file"}, "FILE", TEMPLATE_USERS, "a Jinja template to use in place of the model's",
     TEXT(chat_template.path)},
    {{"--chat-template-kwargs"}, "JSON", TEMPLATE_USERS, "an object of further variables for the template",
     TEXT(chat_template.kwargs)},
    {{"--reasoning"}, "on|off|auto", TEMPLATE_USERS, "sets enable_thinking; auto leaves it undefined",
     CHOICE(chat_template.reasoning)},

    HEADING("Server"),
    {{"--host"}, "HOST", SERVE, "the address to listen on (default 127.0.0.1)", TEXT(serve.host)},
    {{"--port"}, "N", SERVE, "0: any that is free", INTEGER(serve.port, 0, 65535)},
    {{"--api-key"}, "KEY", SERVE, "what clients must send (default: $VOLTAIC_API_KEY, or none)",
     TEXT(serve.api_key)},
    {{"-a", "--alias"}, "NAME", SERVE, "the model's name in responses (default: the file's)",
     TEXT(serve.alias)},
    {{"-to", "--timeout"}, "N", SERVE, "seconds to wait for a client to send or to read",
     INTEGER(serve.timeout_seconds, 1, 86400)},
    {{"--max-queue"}, "N", SERVE, "requests that may run or wait at once", INTEGER(serve.max_queue, 1, 65536)},
    {{"--max-connections"}, "N", SERVE, "connections that may be open at once",
     INTEGER(serve.max_connections, 1, 65536)},

    HEADING("Tests"),
    {{"-p", "--n-prompt"}, "N,...", BENCH, "tokens to prefill; 0: no such test (default 512)",
     LIST(bench.prompt_lengths)},
    {{"-n", "--n-gen"}, "N,...", BENCH, "tokens to generate; 0: no such test (default 128)",
     LIST(bench.generation_lengths)},
    {{"-d", "--n-depth"}, "N,...", BENCH, "tokens in the context before a test (default 0)",
     LIST(bench.depths)},
    {{"-np", "--parallel"}, "N", BENCH, "sequences at once; the rate is their total",
     INTEGER(context.n_parallel, 1, 4096)},
    {{"-r", "--repetitions"}, "N", BENCH, "timed runs of each test", INTEGER(bench.repetitions, 1, 100000)},
    {{"--no-warmup"}, NULL, BENCH, "leave out the untimed run of each test", SWITCH(bench.no_warmup, 1)},

    HEADING("Output"),
    {{"-o", "--output"}, "md|json", BENCH, "a Markdown table or JSON", CHOICE(bench.format)},
    {{"-o", "--output"}, "text|json", DOCTOR, "text or one JSON object", CHOICE(doctor_format)},
    {{"-o", "--output"}, "FILE", BATCH, "the results, which it adds to; -: standard output",
     TEXT(batch.output_path)},
    {{"--pooling"}, "model|mean|cls|last", API_USERS, "how tokens make one embedding", CHOICE(batch.pooling)},
    {{"--print-prompt"}, NULL, CHAT, "print the rendered prompt, and load nothing",
     SWITCH(chat.print_prompt, 1)},
    {{"--no-bos"}, NULL, TOKENIZE, "add no BOS or EOS token", SWITCH(no_bos, 1)},
    {{"--per-token"}, NULL, SCORE, "print id<TAB>logprob for each token after the first",
     SWITCH(per_token, 1)},

    HEADING("Generation"),
    {{"-n", "--predict", "--n-predict"}, "N", SAMPLERS, "the most tokens to generate; -1: no limit",
     INTEGER(request.max_tokens, -2, INT32_MAX)},
    {{"-s", "--seed"}, "N", RUN | CHAT, "the sampler's seed; -1: random (default -1)", .kind = FLAG_SEED},
    {{"-s", "--seed"}, "N", BATCH, "with a line's id, makes its seed; -1: random (default 0)",
     .kind = FLAG_SEED},
    {{"--temp", "--temperature"}, "X", SAMPLERS, "0 or less: always the most likely token",
     REAL(request.temperature, -1000, 1000)},
    {{"--top-k"}, "N", SAMPLERS, "keep the N most likely tokens; 0: off",
     INTEGER(request.top_k, -1, INT32_MAX)},
    {{"--top-p"}, "X", SAMPLERS, "keep tokens up to a total probability; 1: off",
     REAL(request.top_p, 0, 1)},
    {{"--min-p"}, "X", SAMPLERS, "keep those X times as likely as the best; 0: off",
     REAL(request.min_p, 0, 1)},
    {{"--repeat-penalty"}, "X", SAMPLERS, "scales down recent tokens' logits; 1: off",
     REAL(request.repeat_penalty, 0.001, 1000)},
    {{"--repeat-last-n"}, "N", SAMPLERS, "tokens that the penalties see; -1: all",
     INTEGER(request.repeat_last_n, -1, INT32_MAX)},
    {{"--presence-penalty"}, "X", SAMPLERS, "taken once from a recent token's logit",
     REAL(request.presence_penalty, -1000, 1000)},
    {{"--frequency-penalty"}, "X", SAMPLERS, "taken from it for each occurrence",
     REAL(request.frequency_penalty, -1000, 1000)},
    {{"--ignore-eos"}, NULL, SAMPLERS, "never draw a token that ends generation",
     SWITCH(request.ignore_eos, 1)},
    {{"-r", "--reverse-prompt"}, "TEXT", SAMPLERS, "stop before this string; may repeat", .kind = FLAG_STOP},

    HEADING("State"),
    {{"--prompt-cache"}, "FILE", RUN | CHAT, "start from the state in this file, and save the prompt's there",
     TEXT(prompt_cache_path)},
    {{"--prompt-cache"}, "FILE", API_USERS, "a saved state for prompts to start from",
     TEXT(prompt_cache_path)},
    {{"--prompt-cache-ro"}, NULL, SAMPLERS, "never write that file", SWITCH(prompt_cache_is_read_only, 1)},
    {{"--prefixes"}, "N", API_USERS | INFO, "prefixes that can stay cached; -1: by the kind of model",
     INTEGER(n_prefixes, -1, 4096)},

    HEADING("Devices"),
    {{"-dev", "--device"}, "LIST", PLANNERS, "CUDA0,CUDA1 or CPU (default: as few cards as hold the model)",
     TEXT(load.devices)},
    {{"-dev", "--device"}, "LIST", DOCTOR, "the cards to examine, such as CUDA0,CUDA1 (default: all)",
     TEXT(load.devices)},
    {{"-ts", "--tensor-split"}, "X,...", PLANNERS, "each device's share of the layers", .kind = FLAG_SPLIT},
    {{"--assume-cards"}, "GIB,...", INFO, "plan for cards of these sizes instead of the installed ones",
     .kind = FLAG_CARDS, .min = 1, .max = 1024},
    {{"-t", "--threads"}, "N", PLANNERS, "threads of the CPU back end; 0: one a core",
     INTEGER(n_threads, -1, 1024)},

    HEADING("Memory"),
    {{"-c", "--ctx-size"}, "N", SAMPLERS | INFO, "tokens of context; 0: what fits, up to the model's",
     INTEGER(context.n_context, 0, INT32_MAX)},
    {{"-c", "--ctx-size"}, "N", SCORE, "tokens of context; 0: the text's length",
     INTEGER(context.n_context, 0, INT32_MAX)},
    {{"-ub", "--ubatch-size"}, "N", PLANNERS, "the most tokens in one step; 0: the planner's choice",
     INTEGER(context.chunk_rows, 0, INT32_MAX)},
    {{"-np", "--parallel"}, "N", SAMPLERS | SCORE | INFO, "sequences to make room for",
     INTEGER(context.n_parallel, 1, 4096)},
    {{"-ctk", "--cache-type-k"}, "f16|q8_0", PLANNERS, "the type of cached keys", CHOICE(context.key_type)},
    {{"-ctv", "--cache-type-v"}, "f16|q8_0", PLANNERS, "the type of cached values",
     CHOICE(context.value_type)},
    {{"--mem-budget-mb"}, "MIB", PLANNERS, "the most memory to take of each device; 0: all that is free",
     INTEGER(budget_mib, 0, INT32_MAX)},

    HEADING("Mechanisms"),
    {{"--route"}, "ROUTE", PLANNERS, "short for --set route=ROUTE", .kind = FLAG_ROUTE},
    {{"--set"}, "NAME=VALUE", PLANNERS, "set one of the selectors below; may repeat", .kind = FLAG_SELECTOR},
    {{"--report"}, NULL, LOADERS, "say what ran, how often and for how long", SWITCH(report, 1)},
    {{"--report-json"}, "FILE", LOADERS, "write the same as one JSON object", TEXT(report_path)},

    HEADING("General"),
    {{"-h", "--help"}, NULL, ANYWHERE, "print this help", SWITCH(question, ASKS_HELP)},
    {{"--version"}, NULL, ANYWHERE, "print the version", SWITCH(question, ASKS_VERSION)},
    {{"--list-devices"}, NULL, ANYWHERE, "print the devices that -dev can name",
     SWITCH(question, ASKS_DEVICES)},

    HEADING("Accepted from llama.cpp's command lines, to no effect"),
    {{"-ngl", "--gpu-layers", "--n-gpu-layers"}, "N|all", PLANNERS, "if it covers every layer",
     .kind = FLAG_GPU_LAYERS},
    {{"-fa", "--flash-attn"}, "on|auto|1", PLANNERS, "flash attention is the only attention",
     .kind = FLAG_ONLY_CHOICE},
    {{"-sm", "--split-mode"}, "layer", PLANNERS, "models are split between layers only; -dev picks the cards",
     .kind = FLAG_ONLY_CHOICE},
    {{"-b", "--batch-size"}, "N", PLANNERS, "-ub alone sets the size of a step",
     .kind = FLAG_IGNORED, .max = INT32_MAX},
    {{"--no-mmap"}, NULL, PLANNERS, "weights are always copied to the device", .kind = FLAG_IGNORED},
    {{"--mlock"}, NULL, PLANNERS, "weights on a card are never paged out", .kind = FLAG_IGNORED},
    {{"--jinja"}, NULL, SAMPLERS | SCORE | INFO, "there is no other kind of template", .kind = FLAG_IGNORED},
    {{"--no-warmup"}, NULL, SAMPLERS | SCORE | INFO, "only bench warms up", .kind = FLAG_IGNORED},
    {{"-no-cnv", "--no-conversation"}, NULL, RUN, "the prompt is always raw", .kind = FLAG_IGNORED},
    {{"--no-display-prompt"}, NULL, RUN | CHAT, "the prompt is never echoed", .kind = FLAG_IGNORED},

    /* These stay out of the help. */
    {{"-ot", "--override-tensor"}, NULL, PLANNERS,
     "whole layers are placed, not single tensors; use -dev and -ts", .kind = FLAG_REFUSED},
    {{"-mm", "--mmproj"}, NULL, PLANNERS, "voltaic reads text only; the model runs without its projector",
     .kind = FLAG_REFUSED},
    {{"--lora"}, NULL, PLANNERS, "adapters are not applied; merge it into the model with llama-export-lora",
     .kind = FLAG_REFUSED},
    {{"--grammar"}, NULL, PLANNERS, "sampling runs on the card, which cannot follow a grammar",
     .kind = FLAG_REFUSED},
};
/* clang-format on */

const size_t n_flags = sizeof flags / sizeof *flags;
