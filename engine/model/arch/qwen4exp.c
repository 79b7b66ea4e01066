/* Qwen3.8-Flash-Next: Qwen3.5's mixture with several residual streams, sparse attention, and a table of
 * n-grams. */
#include "engine/model/arch/family.h"

#include <inttypes.h>

enum { MAX_STREAMS = 16 };

extern const struct family qwen35_family;

static void read_streams(struct reader *reader, struct config *config)
{
    int32_t most = config->n_embedding ? MAX_WIDTH / config->n_embedding : 0;
    config->n_streams =
        read_count(reader, "hyper_connection.count", REQUIRED, 1, most < MAX_STREAMS ? most : MAX_STREAMS);
    config->blend_rank = read_count(reader, "hyper_connection.low_rank", REQUIRED, 1, MAX_WIDTH);
    config->residual_width = config->n_streams * config->n_embedding;
    if (config->n_embedding % 4)
        refuse(reader, ERR_UNSUPPORTED, "embedding_length is no multiple of 4, which several streams need");
}

/* A model whose MTP block is in another file has no ratio for that, so it takes the last layer's. */
static void add_indexers(struct reader *reader, struct config *config)
{
    for (int32_t l = 0; l <= config->n_layers; l++) {
        struct indexer_config *indexer = &config->layers[l].attention.indexer;
        reader->layer = (l < config->n_blocks ? l : l - 1) + 1;
        int32_t block_size = read_count(reader, "attention.compress_ratios", 0, 0, PAGE_TOKENS);
        reader->layer = 0;
        *indexer = (struct indexer_config){0};
        int32_t absent = block_size ? REQUIRED : 1;
        int32_t n_heads =
            read_count(reader, "attention.indexer.head_count", absent, 1, MAX_WIDTH / MAX_HEAD_SIZE);
        int32_t size = read_count(reader, "attention.indexer.key_length", absent, 1, MAX_HEAD_SIZE);
        int32_t n_keys = read_count(reader, "attention.indexer.top_k", absent, block_size, MAX_WIDTH);
        if (!block_size || config->layers[l].mixer != MIXER_ATTENTION)
            continue;
        if (PAGE_TOKENS % block_size)
            refuse(reader, ERR_UNSUPPORTED, "%.*s.attention.compress_ratios has %d, which does not divide %d",
                   GGUF_PRINT(reader->prefix), block_size, PAGE_TOKENS);
        if (size < 2 * config->ropes->n_pairs)
            refuse(reader, ERR_UNSUPPORTED,
                   "%.*s.attention.indexer.key_length is less than rope.dimension_count",
                   GGUF_PRINT(reader->prefix));
        *indexer = (struct indexer_config){n_heads, size, {block_size, n_keys / block_size}};
    }
}

static void read_numbers(struct reader *reader, const char *name, uint64_t *numbers, int32_t count,
                         int64_t min)
{
    const struct gguf_value *value = find_key(reader, name, true);
    for (int32_t i = 0; value && i < count; i++) {
        int64_t number = 0;
        if (value->count != (size_t)count || !gguf_integer_at(value, i, &number) || number < min)
            refuse(reader, ERR_FORMAT, "%s must have %d whole numbers from %" PRId64 " up", reader->key,
                   count, min);
        numbers[i] = number;
    }
}

static void add_ngrams(struct reader *reader, struct config *config)
{
    struct ngram_config *ngrams = &config->ngrams;
    const struct gguf_value *layers = find_key(reader, "ple.layers", false);
    if (!layers || !layers->count)
        return;
    if (layers->count > 1)
        refuse(reader, ERR_UNSUPPORTED, "%s has several layers, which is not supported", reader->key);
    config->layers[read_count(reader, "ple.layers", REQUIRED, 0, config->n_layers - 1)].has_ngrams = true;
    read_count(reader, "ple.conv_kernel", CONV_TAPS, CONV_TAPS, CONV_TAPS);
    ngrams->longest = read_count(reader, "ple.ngram_size", REQUIRED, 2, MAX_NGRAM);
    ngrams->n_heads = (ngrams->longest - 1) * read_count(reader, "ple.heads_per_ngram", REQUIRED, 1,
                                                         MAX_NGRAM_HEADS / (MAX_NGRAM - 1));
    ngrams->separator = read_count(reader, "ple.eos_token_id", REQUIRED, 0, MAX_VOCAB);
    read_numbers(reader, "ple.layer_multipliers", ngrams->multipliers, ngrams->longest, 0);
    read_numbers(reader, "ple.head_vocab_sizes", ngrams->sizes, ngrams->n_heads, 1);
    read_numbers(reader, "ple.head_offsets", ngrams->offsets, ngrams->n_heads, 0);
    int32_t width = read_count(reader, "embedding_length_per_layer_input", REQUIRED, 1, MAX_WIDTH);
    if (width * ngrams->n_heads != config->n_embedding)
        refuse(reader, ERR_FORMAT, "%s is %d, but %d such rows must make embedding_length", reader->key,
               width, ngrams->n_heads);
}

static void describe(struct reader *reader, struct config *config, struct layer_config layer)
{
    layer.delta_gate = ACTIVATION_SIGMOID;
    qwen35_family.describe(reader, config, layer);
    for (int32_t l = 0; l <= config->n_layers; l++)
        config->layers[l].mixer_norm = config->layers[l].ffn_norm = NULL;
    read_streams(reader, config);
    add_indexers(reader, config);
    add_ngrams(reader, config);
}

const struct family qwen4exp_family = {{"qwen4exp"}, .describe = describe};
