#include "cli/args/foreign.h"
#include "cli/api/text.h"

static const char lacks_sampler[] =
    "the samplers are the penalties, top-k, top-p, min-p and temperature, in that order";
static const char from_file[] = "the model runs as its file describes it";

/* clang-format off */
static const struct foreign_flags table[] = {
    /* What we do anyway. */
    {.spellings = "-kvu|--kv-unified|-cb|--cont-batching|--no-context-shift|--cache-prompt|--jinja|--metrics|"
     "--embedding|--embeddings|--ui|--webui|--no-slots|--prefill-assistant|--no-skip-chat-parsing|"
     "-kvo|--kv-offload|--no-mmproj|--no-mmproj-auto|-bs|--backend-sampling|--spec-default|-no-cnv|"
     "--no-conversation|--no-display-prompt|--no-cors-credentials|--no-ui-mcp-proxy|--no-webui-mcp-proxy|"
     "-no-ag|--no-agent|--rerank|--reranking"},
    /* What tunes memory, loading, threads or the log. */
    {.spellings = "-no-kvu|--no-kv-unified|-nocb|--no-cont-batching|--swa-full|--cache-idle-slots|"
     "--no-cache-idle-slots|--mmap|--no-mmap|--mlock|--warmup|--no-warmup|--check-tensors|--repack|-nr|"
     "--no-repack|--no-host|--op-offload|--no-op-offload|--no-mmproj-offload|--no-jinja|--perf|--no-perf|-v|"
     "--verbose|--log-verbose|--log-prefix|--no-log-prefix|--log-timestamps|--no-log-timestamps|"
     "--mmproj-offload|--no-log-jsonl"},
    {.spellings = "-b|--batch-size|-fit|--fit|-fitt|--fit-target|-fitc|--fit-ctx|--cache-reuse|-cram|--cache-ram|"
     "-ctxcp|--ctx-checkpoints|--swa-checkpoints|-cms|--checkpoint-min-step|-sps|--slot-prompt-similarity|"
     "--keep|-dt|--defrag-thold|-lm|--load-mode|-lzm|--lazy-mode|--numa|--threads-http|-tb|--threads-batch|-C|"
     "--cpu-mask|-Cr|--cpu-range|--cpu-strict|--prio|--prio-batch|--poll|--poll-batch|--moe-cache-cpu-share|"
     "-lv|--verbosity|--log-verbosity|--log-colors|--tags|-Cb|--cpu-mask-batch|-Crb|--cpu-range-batch|"
     "--cpu-strict-batch", .has_value = true},
    /* What tunes drafts, which never change a reply. */
    {.spellings = "--spec-draft-n-min|--draft-min|--draft-n-min|--spec-draft-p-min|--draft-p-min|"
     "--spec-draft-p-split|--draft-p-split|--spec-draft-n-ubatch|--spec-draft-sampling|--spec-draft-ngl|-ngld|"
     "--gpu-layers-draft|--n-gpu-layers-draft|--spec-draft-device|-devd|--device-draft|--spec-draft-type-k|"
     "-ctkd|--cache-type-k-draft|--spec-draft-type-v|-ctvd|--cache-type-v-draft|--spec-draft-threads|-td|"
     "--threads-draft|--spec-ngram-mod-n-min|--spec-ngram-mod-n-max|--spec-ngram-mod-n-match|"
     "--spec-ngram-size-n|--spec-ngram-size-m|--spec-ngram-min-hits|--spec-draft-threads-batch|-tbd|"
     "--threads-batch-draft|-lcs|--lookup-cache-static|-lcd|--lookup-cache-dynamic",
     .has_value = true},
    /* The settings of samplers that are off. */
    {.spellings = "--xtc-threshold|--dry-base|--dry-allowed-length|--dry-penalty-last-n|--dry-sequence-breaker|"
     "--dynatemp-exp|--adaptive-decay|--mirostat-lr|--mirostat-ent", .has_value = true},

    /* What we lack. */
    {"--xtc-probability|--dry-multiplier|--dynatemp-range|--mirostat", true, lacks_sampler, "0|0.0"},
    {"--typical|--typical-p", true, lacks_sampler, "1|1.0"},
    {"--top-nsigma|--top-n-sigma|--adaptive-target", true, lacks_sampler, "-1|-1.0"},
    {"--samplers|--sampler-seq|--sampling-seq", true, lacks_sampler,
     "penalties;top_k;top_p;min_p;temperature|penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"},
    {"--context-shift", false, "a full context ends a reply, and nothing is dropped from it", NULL},
    {"--kv-unified-per-slot", true, "any sequence may use all of the context", NULL},
    {"-nkvo|--no-kv-offload", false, "a layer's cache is on its device; -ctk and -ctv make it smaller", NULL},
    {"-ot|--override-tensor|-ncffn|--n-cpu-ffn", true,
     "whole layers are placed, not single tensors; use -dev, -ts and --n-cpu-moe", NULL},
    {"--rpc", true, "all cards must be in one machine", NULL},
    {"--override-kv|--rope-scaling|--rope-scale|--rope-freq-base|--rope-freq-scale|--yarn-orig-ctx|"
     "--yarn-ext-factor|--yarn-attn-factor|--yarn-beta-slow|--yarn-beta-fast|--control-vector|"
     "--control-vector-scaled", true, from_file, NULL},
    {"-mm|--mmproj|-mmu|--mmproj-url|--media-path|--image-min-tokens|--image-max-tokens", true,
     "voltaic reads text only; the model runs without its projector", NULL},
    {"--lora-init-without-apply", false, "adapters are fixed at the start, and apply to every request", NULL},
    {"-hfd|-hfrd|--hf-repo-draft|--spec-draft-hf|-mu|--model-url|-dr|--docker-repo", true,
     "only -hf downloads; give the file with -m or -md", NULL},
    {"--embd-normalize", true, "embeddings always have a length of 1", "2"},
    {"--reasoning-format", true, "reasoning always comes apart from the answer", "auto|deepseek"},
    {"--reasoning-budget-message", true, "the budget closes the reasoning with no message", NULL},
    {"--reasoning-preserve|--no-reasoning-preserve", false,
     "the template decides; set its variable with --chat-template-kwargs", NULL},
    {"--skip-chat-parsing|-sp|--special", false, "a reply never shows its markup or its control tokens", NULL},
    {"--no-prefill-assistant", false, "send add_generation_prompt in a body instead", NULL},
    {"--slots|--props", false, "there is no /slots, and /props can only be read; see /metrics", NULL},
    {"--slot-save-path", true, "clients cannot save state; --prompt-cache loads one for all", NULL},
    {"--models-dir|--models-preset|--models-max|--models-memory-margin|--sleep-idle-seconds", true,
     "a server holds one model for its life; llama-swap can start and stop it", "-1"},
    {"--ssl-key-file|--ssl-cert-file|--api-prefix|--path", true, "put a proxy in front for that", NULL},
    {"--cors-methods|--cors-headers", true, "a page that --cors-origins allows may use them all", NULL},
    {"--ui-config|--webui-config|--ui-config-file|--webui-config-file", true, "the chat page has no settings", NULL},
    {"--log-file", true, "the log goes to standard error; redirect that", NULL},
    {"--tools|--tools-runtime|--mcp-servers-config|--mcp-servers-json", true, "the server runs no tools", NULL},
    {"-ag|--agent|--ui-mcp-proxy|--webui-mcp-proxy", false, "the server runs no tools", NULL},
    {0},
};
/* clang-format on */

const struct foreign_flags *find_foreign_flag(const char *spelling)
{
    const struct foreign_flags *row = table;
    while (row->spellings && !is_among(spelling, row->spellings))
        row++;
    return row->spellings ? row : NULL;
}
