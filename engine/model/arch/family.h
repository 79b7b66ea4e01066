/* What a family of architectures provides, and the parts that it builds its layers from. */
#pragma once

#include "engine/model/reader.h"
#include "engine/model/rope.h"

struct family {
    const char *architectures[5]; /* its values of general.architecture, up to a NULL */
    /* Fills config->layers and config->ropes, starting from a plain layer. It may also set the model's other
     * numbers, and a default for epsilon. A key that it reads counts as implemented; see keys.c. */
    void (*describe)(struct reader *reader, struct config *config, struct layer_config layer);
    bool reads_heads; /* itself, so that it starts from a bare layer */
};

extern const struct family *const families[];                      /* ends with NULL */
const struct family *find_family(struct gguf_string architecture); /* or NULL */

/* Attention over all positions with the first RoPE, SiLU, and a norm before each half. It has no FFN yet. A
 * plain layer also has its heads. */
#define BARE_LAYER ((struct layer_config){.mixer_norm = "attn_norm.weight", .ffn_norm = "ffn_norm.weight"})
struct layer_config read_plain_layer(struct reader *reader, const struct config *config);

/* Each gives a layer its FFN. `width_key` names the width of one expert. */
void read_ffn(struct reader *reader, struct layer_config *layer);
void read_experts(struct reader *reader, struct config *config, struct layer_config *layer,
                  const char *width_key);
void read_ffn_or_experts(struct reader *reader, struct config *config, struct layer_config *layer);

/* Gives it a norm for each head of q and k, and one on each half's result. */
void add_gemma_norms(struct layer_config *layer);

/* Makes every block such a layer. */
void repeat_layer(struct config *config, struct layer_config layer);

/* Gives the file's local layers its window, and that RoPE. `period` is for a file without a pattern. */
void add_windows(struct reader *reader, struct config *config, int32_t period, int32_t rope);

/* Whether a layer is in a pattern: by the file's flags if there are any, and else unless it ends a period. */
bool is_in_pattern(struct reader *reader, int32_t layer, const struct gguf_value *flags, int32_t period);
