/* libvoltaic: language-model inference for NVIDIA Volta.
 *
 * Errors.  A call that can fail returns a status and, unless `error` is NULL, puts a message there.
 *          Success leaves it alone, and a failed open leaves a NULL handle. The library never prints,
 *          exits or aborts, and leaves the caller's current CUDA device alone. A message may name an
 *          option of a load or a context in backquotes, which a program can replace with its own word.
 * Structs. Those that begin with `size` can grow in later releases. Fill options with their defaults
 *          function; before asking for a result, set its `size` to its sizeof. NULL options mean defaults.
 * Threads. Threads may share a model, except while it loads or gets an adapter. A context belongs to
 *          one thread at a time, except for voltaic_cancel. Callbacks run on the thread that made the call.
 * Text.    UTF-8 with a length in bytes, in which NUL is a character like any other. Strings without a
 *          length end at a NUL, and paths are the system's bytes. No call keeps a string or an array. */
#ifndef VOLTAIC_H
#define VOLTAIC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define VOLTAIC_API __attribute__((visibility("default")))

typedef int32_t voltaic_status;
enum {
    VOLTAIC_OK = 0,
    VOLTAIC_ERROR_ARGUMENT = 1,    /* an option or argument is out of range or misspelt */
    VOLTAIC_ERROR_IO = 2,          /* a file cannot be read or written */
    VOLTAIC_ERROR_FORMAT = 3,      /* a file is damaged, or is not the kind that was asked for */
    VOLTAIC_ERROR_UNSUPPORTED = 4, /* valid, but it needs something that voltaic lacks */
    VOLTAIC_ERROR_MEMORY = 5,      /* host or device memory is too small */
    VOLTAIC_ERROR_DEVICE = 6,      /* no driver, no such card, or a card failed */
    VOLTAIC_ERROR_TEXT = 7,        /* invalid UTF-8 */
    VOLTAIC_ERROR_LIMIT = 8,       /* past the context, or another documented limit */
    VOLTAIC_ERROR_NUMERIC = 9,     /* the model produced NaN or infinity */
    VOLTAIC_ERROR_CANCELLED = 10,
};

typedef struct voltaic_error {
    voltaic_status status;
    char message[1020];
} voltaic_error;

typedef struct voltaic_model voltaic_model;     /* a file, its tokenizer and, once loaded, its weights */
typedef struct voltaic_context voltaic_context; /* caches and a scheduler over a loaded model */
typedef struct voltaic_guide voltaic_guide;     /* what replies must look like, and how to parse them */
typedef int32_t voltaic_token;

/* Such as "0.1.0", or between releases "0.1.0+g" and the commit's hash. */
VOLTAIC_API const char *voltaic_version(void);

/* ---- Cards ---- */

typedef struct voltaic_card_info {
    size_t size;
    char name[16]; /* "CUDA0" */
    char description[256];
    uint64_t total_bytes, free_bytes;
    int32_t n_multiprocessors;
    int32_t compute_capability; /* 70 for Volta */
    char pci_address[16];       /* "0000:03:00.0", as lspci -D shows it */
} voltaic_card_info;

/* With no usable card, *count is 0 and the error says why and which driver to get. */
VOLTAIC_API voltaic_status voltaic_card_count(int32_t *count, voltaic_error *error);
/* VOLTAIC_ERROR_UNSUPPORTED is a card that cannot run voltaic's kernels. The message names it, and says why.
 */
VOLTAIC_API voltaic_status voltaic_card_describe(int32_t index, voltaic_card_info *info,
                                                 voltaic_error *error);

/* ---- The doctor. What a callback is given lives until it returns. ---- */

/* Rates are a second's operations, where a multiply and an add are two, or bytes. */
typedef struct voltaic_card_figures {
    size_t size;
    const voltaic_card_info *card;
    const char *driver;                /* "580.65.06 (CUDA 13.0)" */
    double dp4a, fp16, mma;            /* single instructions; mma is the tensor cores' m8n8k4 */
    double dp4a_matmul, tensor_matmul; /* whole matmuls; 0 unless the probe loaded cuBLAS */
    double memory_read, upload, download;
    double probe_seconds;
    /* What route=auto picks. */
    int32_t tensor_rows;      /* quantized matmuls of this many rows or more go to cuBLAS; 0: none do */
    int32_t tensor_attention; /* nonzero: a prompt's attention runs on the tensor cores */
} voltaic_card_figures;

enum { VOLTAIC_CHECK_PASSED = 0, VOLTAIC_CHECK_FAILED = 1, VOLTAIC_CHECK_SKIPPED = 2 };

/* A kernel or a model against the CPU back end, or the bridge between a pair of cards. A card that cannot run
 * the kernels has one check, "card", which is skipped. */
typedef struct voltaic_check {
    size_t size;
    const char *name, *device;
    const char *peer;    /* the pair's other card; NULL for a kernel */
    const char *reason;  /* why it was skipped; otherwise NULL */
    double error, bound; /* a kernel's is relative, and may be infinite; a bridge's counts wrong words */
    int64_t outcome;     /* one of the three above */
} voltaic_check;

typedef struct voltaic_fault {
    size_t size;
    const char
        *kind; /* "driver", "card", "memory", "link", "cublas", "results", "bridge", "model" or a later one */
    const char *problem, *remedy;
} voltaic_fault;

typedef void (*voltaic_card_fn)(void *user, const voltaic_card_figures *figures);
typedef void (*voltaic_check_fn)(void *user, const voltaic_check *check);
typedef void (*voltaic_fault_fn)(void *user, const voltaic_fault *fault);

typedef struct voltaic_doctor_options {
    size_t size;
    const char *devices;     /* "CUDA0,CUDA1"; a card named twice makes a pair with itself. NULL: all cards */
    voltaic_card_fn on_card; /* before the card's checks. Any callback may be NULL */
    voltaic_check_fn on_check;
    voltaic_fault_fn on_fault;
    void *user;
    const char *model_path; /* NULL, or a model whose logits on the cards are compared with the CPU's */
} voltaic_doctor_options;

VOLTAIC_API void voltaic_doctor_defaults(voltaic_doctor_options *options, size_t size);

/* Measures each card, and checks its kernels and the bridge between each pair. It goes on after a fault, and
 * in the end fails with the first one. VOLTAIC_ERROR_ARGUMENT means that nothing was examined. */
VOLTAIC_API voltaic_status voltaic_doctor(const voltaic_doctor_options *options, voltaic_error *error);

/* ---- Selectors: switches for single mechanisms ---- */

typedef struct voltaic_selector {
    size_t size;
    const char *name;
    const char *values; /* separated by '|' */
    const char *default_value;
    const char *help;
} voltaic_selector;

/* Static data; NULL past the last. */
VOLTAIC_API const voltaic_selector *voltaic_selector_at(int32_t index);

/* ---- Options ---- */

enum { VOLTAIC_LOG_INFO = 0, VOLTAIC_LOG_WARNING = 1 };
typedef void (*voltaic_log_fn)(void *user, int32_t level, const char *line);

/* Called about ten times a second, and at the end. A nonzero result cancels the load. */
typedef int32_t (*voltaic_progress_fn)(void *user, uint64_t done_bytes, uint64_t total_bytes);

typedef struct voltaic_load_options {
    size_t size;
    /* "CUDA0,CUDA1" or "CPU": one stage a name. NULL: as few cards as hold the model, or else the CPU. */
    const char *devices;
    /* Each named device's share of the layers, or without names CUDA0's, CUDA1's and so on. 0 leaves one out.
     * NULL: the planner's. */
    const float *split;
    size_t n_split;
    const char *selectors; /* "name=value,name=value"; those of a context are checked and ignored */
    int64_t n_threads;     /* of the CPU back end; 0: one a core */
    voltaic_log_fn log;
    voltaic_progress_fn progress;
    void *user; /* for both callbacks */
    /* Plans for Volta cards with this many bytes each, as CUDA0, CUDA1 and so on, in place of those that are
     * installed. A part of each is left to the driver. voltaic_model_load refuses them. NULL: none. */
    const uint64_t *assumed_cards;
    size_t n_assumed_cards;
    /* The most that the model and all its open contexts may take of each device, with what the driver and
     * the kernels' code are expected to need. 0: all that is free. */
    uint64_t budget_bytes;
    /* In a mixture, the experts of this many layers, from the first, stay in pinned host memory, and each
     * context caches them in a pool on the device. -1, the default: none, unless the model does not fit. */
    int64_t n_offloaded_layers;
    /* A GGUF file with the model's MTP block, to draft with. NULL: the block in the model's own file, if any.
     */
    const char *mtp_path;
} voltaic_load_options;

typedef struct voltaic_context_options {
    size_t size;
    int32_t n_context;       /* tokens, in one pool for all sequences; 0 lets the planner choose */
    int32_t chunk_rows;      /* the most tokens in one step; 0 lets the planner choose */
    int32_t n_parallel;      /* sequences that hold state at once; default 1 */
    int32_t time_operations; /* nonzero: measure each kind of operation for the report, at some cost */
    const char *key_type, *value_type; /* of the KV cache: "f16" (also for NULL), "q8_0" or "q4_0" */
    const char *selectors;             /* as for a load; those of a model are checked and ignored */
    /* With n_context 0: the least that the planner may choose; it takes more cards for it. */
    int64_t min_context;
    /* Prefixes that can stay cached while n_parallel sequences run. Each takes a DeltaNet state or sliding
     * windows, if the model has them. -1, the default: up to 8 for such a model, and else 128. */
    int64_t n_prefixes;
    /* Of each stage's pool of offloaded experts. 0: all that is left, and n_context 0 gives at most 32,768.
     */
    uint64_t expert_pool_bytes;
    /* Unless this is 0, the planner takes more cards until it has such a context, or n_context if that is
     * set. If all give less, it makes room by lowering an n_prefixes of -1, and n_parallel down to
     * min_parallel. voltaic_context_describe gives the result. */
    int32_t preferred_context;
    int32_t min_parallel; /* 0: n_parallel */
    /* With n_prefixes -1, memory that is left over holds more than the default, up to this many. */
    int64_t max_prefixes;
    /* What guesses tokens ahead, which changes the speed and never the reply: "none", or a list such as
     * "draft-mtp,ngram-mod", which is also the default for NULL. The first is the model's MTP block, if it
     * has one that fits and the load was planned with it. The second looks tokens up in the context. */
    const char *drafters;
    int64_t
        draft_depth; /* the drafts in a round, of which more than 7 count as 7; 0, the default: it adapts */
} voltaic_context_options;

enum { VOLTAIC_MAX_ALTERNATIVES = 20, VOLTAIC_MAX_BIASES = 1024 };

typedef struct voltaic_bias {
    voltaic_token token;
    float value; /* added to its logit; -INFINITY bans it */
} voltaic_bias;

/* How a prompt's final hidden states make one embedding. */
enum {
    VOLTAIC_POOL_NONE = 0,
    VOLTAIC_POOL_MEAN = 1,
    VOLTAIC_POOL_FIRST = 2,
    VOLTAIC_POOL_LAST = 3,
    VOLTAIC_POOL_RANK = 4, /* a reranker's, of one value: the probability that the document is relevant */
    VOLTAIC_POOL_AS_MODEL = -1, /* the file's rule, or VOLTAIC_POOL_LAST if it has none */
};

/* How much of a prompt's state to keep. DeltaNet's state and sliding windows cannot go back. */
enum {
    VOLTAIC_KEEP_NOTHING = 0,
    /* With DeltaNet, without its last token, which the same prompt would need again. */
    VOLTAIC_KEEP_PROMPT = 1,
    /* The same, but with such a model only through its last end-of-turn token, if it has one. A chat's next
     * prompt may differ after that. */
    VOLTAIC_KEEP_TURNS = 2,
};

/* The default of six options of sampling, whether integers or floats. It stands for the publisher's value, in
 * the file's general.sampling keys, if there is one. */
enum { VOLTAIC_AS_MODEL = INT32_MIN };

typedef struct voltaic_request_options {
    size_t size;
    int32_t max_tokens; /* to generate; -1, the default: until the context is full */
    /* Sampling, in this order: the guide, biases, penalties, top_k, top_p, min_p, temperature. */
    int32_t repeat_last_n;    /* tokens that the penalties see; -1: all. The model's, else 64 */
    float repeat_penalty;     /* 1: off. The model's, else 1 */
    float presence_penalty;   /* default 0 */
    float frequency_penalty;  /* default 0 */
    int32_t top_k;            /* 0 or less: off. The model's, else 40 */
    float top_p;              /* 1: off. The model's, else 0.95 */
    float min_p;              /* 0: off. The model's, else 0.05 */
    float temperature;        /* 0 or less: the most likely token. The model's, else 0.8 */
    int32_t ignore_eos;       /* nonzero: tokens that end generation are never drawn */
    uint64_t seed;            /* default 0 */
    const char *const *stops; /* generation ends before the first of these strings */
    size_t n_stops;
    int32_t score_prompt; /* nonzero: a VOLTAIC_EVENT_SCORE for each prompt token after the first */
    /* VOLTAIC_KEEP_*: from VOLTAIC_EVENT_KEPT until voltaic_state_release, that state is safe from eviction
     * and can be saved. It needs a place, which n_prefixes provides. */
    int32_t keep;
    int32_t n_alternatives;     /* the likeliest tokens to list with each score and token; default 0 */
    int32_t pooling;            /* VOLTAIC_POOL_*: gives an embedding, and needs max_tokens to be 0 */
    uint64_t tag;               /* comes back in each of its events */
    const voltaic_guide *guide; /* may be NULL, and may be closed once the request is submitted */
    const voltaic_bias *biases; /* those for one token add up */
    size_t n_biases;
    /* Requests share prefixes only if this is the same, since n_cached and the time taken show what was
     * cached. A state that was loaded from a file serves every scope. */
    uint64_t cache_scope;
    int32_t skips_cache; /* nonzero: it starts from no prefix, and leaves none unless `keep` asks for one */
    /* Nonzero: presence_penalty and frequency_penalty count the whole reply and none of the prompt, as in
     * OpenAI's API. repeat_last_n then applies to repeat_penalty alone. */
    int32_t penalizes_reply;
} voltaic_request_options;

/* `size` is sizeof *options. */
VOLTAIC_API void voltaic_load_defaults(voltaic_load_options *options, size_t size);
VOLTAIC_API void voltaic_context_defaults(voltaic_context_options *options, size_t size);
VOLTAIC_API void voltaic_request_defaults(voltaic_request_options *options, size_t size);

/* Replaces each VOLTAIC_AS_MODEL with the value that a request would get; for a NULL model, as if
 * its file had no such keys. A malformed key is VOLTAIC_ERROR_FORMAT, unless its option is set. */
VOLTAIC_API voltaic_status voltaic_request_resolve(const voltaic_model *model,
                                                   voltaic_request_options *options, voltaic_error *error);

/* ---- Models ---- */

/* Strings live as long as the model. The numbers that a file lacks are 0. */
typedef struct voltaic_model_info {
    size_t size;
    const char *name, *architecture;
    const char *tokenizer; /* NULL if the file has none */
    uint64_t file_bytes, n_parameters;
    int32_t n_tensors, n_vocab, n_context, n_embedding, n_feed_forward;
    int32_t n_layers, n_recurrent_layers, n_heads, n_kv_heads, head_size;
    voltaic_token bos, eos;            /* -1 if there is none */
    int32_t n_experts, n_used_experts; /* with experts, n_feed_forward is one expert's */
    int32_t n_local_layers, window;    /* those layers see only that many positions */
    int64_t n_mtp_blocks;              /* in the file, that can draft: 0 or 1 */
    const char *chat_template;         /* not ended by NUL */
    size_t n_chat_template_bytes;
    int64_t is_reranker; /* nonzero: it takes VOLTAIC_POOL_RANK, and gives no tokens, scores or logits */
} voltaic_model_info;

typedef struct voltaic_tensor_info {
    size_t size;
    char name[128], type_name[16];
    int64_t shape[4]; /* row length first */
    uint64_t bytes;
} voltaic_tensor_info;

/* Reads and checks a GGUF file's metadata, and touches no device. That is enough to tokenize, also for a file
 * that holds only a vocabulary or has an architecture that voltaic cannot run. The file stays open for the
 * load, the digest and the first use of a state file, which are VOLTAIC_ERROR_IO if it has changed by then.
 */
VOLTAIC_API voltaic_status voltaic_model_open(voltaic_model **model, const char *path, voltaic_error *error);
/* Close its contexts first. Accepts NULL. */
VOLTAIC_API void voltaic_model_close(voltaic_model *model);
VOLTAIC_API voltaic_status voltaic_model_describe(const voltaic_model *model, voltaic_model_info *info,
                                                  voltaic_error *error);
VOLTAIC_API voltaic_status voltaic_model_tensor(const voltaic_model *model, int32_t index,
                                                voltaic_tensor_info *info, voltaic_error *error);

/* Applies a LoRA adapter's GGUF file to all that the model computes; a strength of 1 is as it was trained.
 * Several add up. Call it before the plan and the load, which check the adapter's tensors. From then on the
 * adapter and its strength count in the model's digest, and in which state files fit. */
VOLTAIC_API voltaic_status voltaic_model_add_adapter(voltaic_model *model, const char *path, float strength,
                                                     voltaic_error *error);

/* Tells models apart without a load, and is the same in every release. It covers the metadata, each tensor's
 * name, type and shape, and the weights: past 64 MiB, about that much, evenly spread over every tensor.
 * The path, the file's times and a split into parts do not count. */
VOLTAIC_API voltaic_status voltaic_model_digest(const voltaic_model *model, uint64_t *digest,
                                                voltaic_error *error);

/* One stage of a plan: a run of layers on one device. */
typedef struct voltaic_stage_info {
    size_t size;
    char device[16], description[256];
    int32_t first_layer, n_layers;
    int32_t n_context, chunk_rows; /* the same for every stage */
    uint64_t weight_bytes, cache_bytes, scratch_bytes;
    uint64_t free_bytes; /* on the device, before the load */
    /* Offloaded experts. Their pool is a part of cache_bytes. */
    uint64_t host_bytes, expert_pool_bytes;
    int32_t n_offloaded_layers, n_expert_slots;
    int32_t n_parallel, n_prefixes; /* the same for every stage */
    uint64_t mtp_weight_bytes,
        mtp_cache_bytes; /* the parts of weight_bytes and cache_bytes for an MTP block */
} voltaic_stage_info;

/* `stage` lives until the callback returns. */
typedef void (*voltaic_stage_fn)(void *user, const voltaic_stage_info *stage);

/* Describes, stage by stage, what voltaic_model_load would do, or fails as it would. Uploads nothing. */
VOLTAIC_API voltaic_status voltaic_model_plan(const voltaic_model *model, const voltaic_load_options *load,
                                              const voltaic_context_options *context,
                                              voltaic_stage_fn on_stage, void *user, voltaic_error *error);

/* Places and uploads the weights, leaving room for one context with the given options. If that cannot
 * fit, it fails before any upload. After a failure it may be called again. */
VOLTAIC_API voltaic_status voltaic_model_load(voltaic_model *model, const voltaic_load_options *load,
                                              const voltaic_context_options *context, voltaic_error *error);

/* ---- Tokens ---- */

enum {
    VOLTAIC_ADD_SPECIAL = 1,   /* BOS and EOS where the model adds them, but never a second one */
    VOLTAIC_PARSE_SPECIAL = 2, /* the spellings of control tokens become those tokens */
};

/* Release *tokens with voltaic_free. */
VOLTAIC_API voltaic_status voltaic_tokenize(const voltaic_model *model, const char *text, size_t n_bytes,
                                            uint32_t flags, voltaic_token **tokens, size_t *n_tokens,
                                            voltaic_error *error);
/* The bytes that a token adds to generated text, maybe part of a character. A control token adds none, unless
 * `flags` has VOLTAIC_PARSE_SPECIAL. They live with the model. */
VOLTAIC_API voltaic_status voltaic_token_piece(const voltaic_model *model, voltaic_token token,
                                               uint32_t flags, const char **bytes, size_t *n_bytes,
                                               voltaic_error *error);
VOLTAIC_API void voltaic_free(void *memory);

/* ---- Chat ---- */

typedef struct voltaic_chat_options {
    size_t size;
    const char *chat_template; /* Jinja, ended by NUL; default NULL: the model's tokenizer.chat_template */
} voltaic_chat_options;

VOLTAIC_API void voltaic_chat_defaults(voltaic_chat_options *options, size_t size);

/* Renders a conversation as the model's prompt. The model need not be loaded.
 *
 * `variables` is a JSON object of the template's variables: `messages`, and optionally `tools`,
 * `add_generation_prompt` (default true), `enable_thinking` and any other. `bos_token` and `eos_token` are
 * the model's. Text from the variables never becomes a control token, so submit *tokens, and only show *text.
 * The tokens begin with one BOS if the model adds it. The text is followed by a NUL. Either pair of outputs
 * may be NULL; release both with voltaic_free.
 *
 * Wrong variables, and a conversation that the template refuses, are VOLTAIC_ERROR_ARGUMENT. A syntax error
 * is VOLTAIC_ERROR_FORMAT. No template, or Jinja that voltaic lacks, is VOLTAIC_ERROR_UNSUPPORTED. */
VOLTAIC_API voltaic_status voltaic_chat_render(const voltaic_model *model, const char *variables,
                                               size_t n_bytes, const voltaic_chat_options *options,
                                               char **text, size_t *n_text_bytes, voltaic_token **tokens,
                                               size_t *n_tokens, voltaic_error *error);

/* ---- Reranking ---- */

/* A reranker's prompt for a query and one document, to run with VOLTAIC_POOL_RANK. Neither text can become a
 * control token. Prompts with one query begin alike, so the context computes that part once. The model need
 * not be loaded, and any other than a reranker is VOLTAIC_ERROR_UNSUPPORTED. Release *tokens with
 * voltaic_free. */
VOLTAIC_API voltaic_status voltaic_rank_render(const voltaic_model *model, const char *query,
                                               size_t n_query_bytes, const char *document,
                                               size_t n_document_bytes, voltaic_token **tokens,
                                               size_t *n_tokens, voltaic_error *error);

/* ---- Guides: constraints, tools, and the parts of a reply ---- */

typedef struct voltaic_guide_options {
    size_t size;
    /* What the answer must match; one at most. It follows any reasoning that the prompt opens, or that the
     * model opens in a chat. */
    const char *json_schema;
    const char *regex;
    const char *grammar;      /* llama.cpp's GBNF */
    int32_t reasoning_budget; /* tokens, after which the reasoning is closed; -1, the default: no limit */
    /* Nonzero: events have `parts`, and stop strings apply only to the answer's text. Tools need this. */
    int32_t is_chat;
    const char *chat_template; /* as for voltaic_chat_render; it shows how the model writes its replies */
    const char *tools;         /* OpenAI's JSON array. Calls to those that are `strict` meet their schemas */
    const char *required_tool; /* the answer must be a call to this one */
    int32_t requires_call;     /* nonzero: the answer must be a call to any */
    int32_t single_call;       /* nonzero: the first call ends the reply */
    /* Nonzero: a call's parts come once it is whole, so that one which is cut off or malformed can be text.
     */
    int64_t whole_calls;
} voltaic_guide_options;

typedef struct voltaic_guide_info {
    size_t size;
    const char *format;     /* static: the template's way of writing calls, by name, or "unknown" */
    int64_t call_id_length; /* unless 0, the template takes back only ids of so many letters and digits */
} voltaic_guide_info;

VOLTAIC_API void voltaic_guide_defaults(voltaic_guide_options *options, size_t size);

/* The model need not be loaded. A large grammar can take a second, so call this on another thread than the
 * one that polls. Any number of requests, on any of the model's contexts, may share the guide.
 *
 * What is malformed is VOLTAIC_ERROR_ARGUMENT, what cannot be enforced is VOLTAIC_ERROR_UNSUPPORTED, and too
 * much is VOLTAIC_ERROR_LIMIT. A reply that finishes with VOLTAIC_FINISH_STOP obeys its guide. */
VOLTAIC_API voltaic_status voltaic_guide_compile(voltaic_guide **guide, const voltaic_model *model,
                                                 const voltaic_guide_options *options, voltaic_error *error);
/* Close it before its model. Accepts NULL. */
VOLTAIC_API void voltaic_guide_close(voltaic_guide *guide);
VOLTAIC_API voltaic_status voltaic_guide_describe(const voltaic_guide *guide, voltaic_guide_info *info,
                                                  voltaic_error *error);

enum {
    VOLTAIC_PART_REASONING = 0,
    VOLTAIC_PART_TEXT = 1,      /* of the answer */
    VOLTAIC_PART_CALL = 2,      /* begins a call, and is the tool's name */
    VOLTAIC_PART_ARGUMENTS = 3, /* more of that call's JSON object */
    VOLTAIC_PART_CALL_END = 4,  /* empty. A call that is cut off or goes wrong after it has begun has none */
};

/* More of a chat's reply, in whole characters and without markup. Skip kinds that you do not know. */
typedef struct voltaic_part {
    int64_t kind;
    const char *text;
    size_t n_bytes;
} voltaic_part;

/* ---- Contexts ---- */

typedef struct voltaic_context_info {
    size_t size;
    const char *route; /* static: "tensor" if any stage uses tensor cores, else "dp4a" or "cpu" */
    int32_t n_context, chunk_rows, n_parallel, n_stages;
    int64_t n_prefixes;
    const char *drafters; /* static: those that it uses, spelt as in its options */
} voltaic_context_info;

VOLTAIC_API voltaic_status voltaic_context_open(voltaic_context **context, voltaic_model *model,
                                                const voltaic_context_options *options, voltaic_error *error);
/* Drops unfinished requests. Accepts NULL. */
VOLTAIC_API void voltaic_context_close(voltaic_context *context);
VOLTAIC_API voltaic_status voltaic_context_describe(const voltaic_context *context,
                                                    voltaic_context_info *info, voltaic_error *error);

enum {
    VOLTAIC_REPORT_COUNT = 0,     /* `count` of tokens_computed, link_bytes and the like */
    VOLTAIC_REPORT_SELECTOR = 1,  /* its `value`, and the `count` of times that its mechanism ran */
    VOLTAIC_REPORT_KERNEL = 2,    /* `count` of launches */
    VOLTAIC_REPORT_OPERATION = 3, /* device `seconds`; only with time_operations */
};

typedef struct voltaic_report_line {
    size_t size;
    const char *name, *value; /* static; `value` is NULL where it does not apply */
    uint64_t count;
    double seconds;
    int64_t section; /* VOLTAIC_REPORT_*; skip those that you do not know */
} voltaic_report_line;

typedef void (*voltaic_report_fn)(void *user, const voltaic_report_line *line);

/* What the context has done since it was opened, section by section. */
VOLTAIC_API voltaic_status voltaic_context_report(voltaic_context *context, voltaic_report_fn on_line,
                                                  void *user, voltaic_error *error);

/* ---- Requests, many at a time ---- */

typedef uint64_t voltaic_request; /* never 0, never reused within a context */

enum {
    VOLTAIC_EVENT_IDLE = 0,     /* no request is left */
    VOLTAIC_EVENT_SCORE = 1,    /* a prompt token and its log-probability */
    VOLTAIC_EVENT_TOKEN = 2,    /* a generated token, its log-probability, and the text that it releases */
    VOLTAIC_EVENT_DONE = 3,     /* a request's last event, with any text that was still held back */
    VOLTAIC_EVENT_KEPT = 4,     /* the state of `position` tokens stays, however the request ends */
    VOLTAIC_EVENT_PROGRESS = 5, /* the prompt has been computed up to `position` */
};

enum {
    VOLTAIC_FINISH_NONE = 0,
    VOLTAIC_FINISH_STOP = 1,    /* an end-of-generation token, a stop string, or the end of a guide */
    VOLTAIC_FINISH_LENGTH = 2,  /* max_tokens, a full context, or a stop string in a constrained answer */
    VOLTAIC_FINISH_FAILURE = 3, /* see `failure`; other requests go on */
};

typedef struct voltaic_alternative {
    voltaic_token token;
    float logprob;
} voltaic_alternative;

/* Pointers live until the next call on the context. Skip kinds that you do not know. */
typedef struct voltaic_event {
    size_t size;
    voltaic_request request;
    int32_t kind;
    voltaic_token token;
    int32_t position; /* of `token` in its sequence */
    float logprob;    /* under the model itself, before penalties, filters and temperature */
    const char *text; /* whole characters, and no part of a stop string; never NULL */
    size_t n_text_bytes;
    int32_t finish;
    int32_t n_prompt, n_cached, n_generated; /* tokens so far */
    const voltaic_error *failure;            /* with VOLTAIC_FINISH_FAILURE, also for a cancellation */
    const voltaic_alternative *alternatives; /* with a score or a token; the likeliest first */
    size_t n_alternatives;
    const float *embedding; /* with VOLTAIC_EVENT_DONE, if there was pooling; not normalised */
    size_t n_embedding;
    uint64_t tag;
    /* So far: the steps that checked drafts, and the drafts that were right. A round gives those and one
     * more. */
    int32_t n_rounds, n_accepted_drafts;
    const voltaic_part *parts; /* what `text` adds to a chat's reply, if the request's guide is for one */
    size_t n_parts;
    int64_t stop_number; /* with VOLTAIC_EVENT_DONE: which of `stops` ended the reply, from 1, or else 0 */
} voltaic_event;

/* Queues a request, copying the prompt and options. Prompt and generated tokens together never exceed
 * the context: a prompt that leaves no room is VOLTAIC_ERROR_LIMIT, and is never truncated. What the
 * prompt shares with earlier ones is computed once, so a request may finish before one submitted earlier. */
VOLTAIC_API voltaic_status voltaic_submit(voltaic_context *context, const voltaic_token *prompt,
                                          size_t n_prompt, const voltaic_request_options *options,
                                          voltaic_request *request, voltaic_error *error);

/* Runs the queued requests until there is an event, which each step gives. A failure other than
 * VOLTAIC_ERROR_ARGUMENT is a device's, and is final: every later request then gets it too. */
VOLTAIC_API voltaic_status voltaic_poll(voltaic_context *context, voltaic_event *event, voltaic_error *error);

/* Ends a request, or with 0 all that have been submitted, once the steps in flight are done. Any thread may
 * call it, and with 0 so may a signal handler. A request that has finished is ignored. The context must
 * stay open until it returns. */
VOLTAIC_API void voltaic_cancel(voltaic_context *context, voltaic_request request);

/* ---- Kept and saved state ---- */

/* Gives up a kept state. It may still serve as a prefix until its room is needed. */
VOLTAIC_API voltaic_status voltaic_state_release(voltaic_context *context, voltaic_request kept,
                                                 voltaic_error *error);

/* Writes a kept state to a file, which any later release opens on any devices. The file appears whole or not
 * at all. One that exists is replaced only if it is a state file, or empty.
 * After VOLTAIC_ERROR_IO, errno is the system's reason, such as ENOSPC, or 0 if it gave none. */
VOLTAIC_API voltaic_status voltaic_state_save(voltaic_context *context, voltaic_request kept,
                                              const char *path, voltaic_error *error);

/* Makes a saved state a prefix for later prompts. Unless `kept` is NULL it is kept too, under that new id.
 * A file that is damaged, or from another model or type of KV cache, is VOLTAIC_ERROR_FORMAT. */
VOLTAIC_API voltaic_status voltaic_state_load(voltaic_context *context, const char *path,
                                              voltaic_request *kept, voltaic_error *error);

typedef struct voltaic_state_info {
    size_t size;
    const char *key_type, *value_type; /* static */
    int64_t n_tokens;
} voltaic_state_info;

/* Checks a whole state file against a model, which need not be loaded. */
VOLTAIC_API voltaic_status voltaic_state_describe(const voltaic_model *model, const char *path,
                                                  voltaic_state_info *info, voltaic_error *error);

/* ---- Requests, one at a time. These need a context with no unfinished request. ---- */

/* A nonzero result cancels the request. It may cancel, and save or release state, but not submit or poll. */
typedef int32_t (*voltaic_event_fn)(void *user, const voltaic_event *event);

/* Tokenizes with `flags` and generates, passing on every event up to and including VOLTAIC_EVENT_DONE. */
VOLTAIC_API voltaic_status voltaic_generate(voltaic_context *context, const char *prompt, size_t n_bytes,
                                            uint32_t flags, const voltaic_request_options *options,
                                            voltaic_event_fn on_event, void *user, voltaic_error *error);

/* logprobs[i], for i < n_tokens - 1, is that of tokens[i + 1] given the tokens before it. Here and below,
 * n_floats is the room in the result; too little is an error. */
VOLTAIC_API voltaic_status voltaic_score(voltaic_context *context, const voltaic_token *tokens,
                                         size_t n_tokens, float *logprobs, size_t n_floats,
                                         voltaic_error *error);

/* The model's n_embedding values, not normalised, or for VOLTAIC_POOL_RANK one. `pooling` cannot be NONE. */
VOLTAIC_API voltaic_status voltaic_embed(voltaic_context *context, const voltaic_token *tokens,
                                         size_t n_tokens, int32_t pooling, float *embedding, size_t n_floats,
                                         voltaic_error *error);

/* n_vocab logits for each of the last n_rows tokens. A row can be 1 MB, which is 5 ms on a CMP's link. */
VOLTAIC_API voltaic_status voltaic_logits(voltaic_context *context, const voltaic_token *tokens,
                                          size_t n_tokens, size_t n_rows, float *logits, size_t n_floats,
                                          voltaic_error *error);

/* ---- For programs that do their own CUDA work. These need a context on cards, with no unfinished request.
 * ---- */

/* Lends the cudaStream_t of the context's last stage, and gives CUDA's number for that card. The stream is in
 * the card's primary context, and lives as long as `context`. Use it only while no request is unfinished,
 * since voltaic captures graphs on it. */
VOLTAIC_API voltaic_status voltaic_context_stream(voltaic_context *context, void **stream, int32_t *card,
                                                  voltaic_error *error);

/* As voltaic_logits and voltaic_embed, into device memory of that card. The result is written after the work
 * that is on the stream already, and before any that follows. The logits never cross the link. */
VOLTAIC_API voltaic_status voltaic_device_logits(voltaic_context *context, const voltaic_token *tokens,
                                                 size_t n_tokens, size_t n_rows, float *logits,
                                                 size_t n_floats, voltaic_error *error);
VOLTAIC_API voltaic_status voltaic_device_embed(voltaic_context *context, const voltaic_token *tokens,
                                                size_t n_tokens, int32_t pooling, float *embedding,
                                                size_t n_floats, voltaic_error *error);

#ifdef __cplusplus
}
#endif
#endif
