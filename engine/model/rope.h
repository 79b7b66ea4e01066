/* Makes RoPE's frequencies from a file's keys, with each kind of scaling. */
#pragma once

#include "engine/model/reader.h"

struct rope_recipe {
    bool halves;
    double base, factor;
    int32_t n_pairs;
    int32_t n_original; /* the context before scaling */
    bool is_yarn;
    bool blends_whole_pairs;           /* the ends of YaRN's blend are rounded outwards */
    double fast_circles, slow_circles; /* YaRN blends the pairs that turn between so often in n_original */
    double log_multiplier;             /* takes back that much of YaRN's magnitude */
    float attention_temperature;
    bool skips_divisors; /* which the file's rope_freqs has for another of its ropes */
};

/* The usual defaults, by the elements that a pair joins. */
#define ROPE_NEIGHBOURS ((struct rope_recipe){.halves = false, .base = 1e4, .factor = 1})
#define ROPE_HALVES ((struct rope_recipe){.halves = true, .base = 1e4, .factor = 1})

/* Half of a key's count of rotated values, which is the whole head if the key is absent. */
int32_t read_pairs(struct reader *reader, const char *name, int32_t head_size);
struct rope_recipe read_rope(struct reader *reader, const struct config *config,
                             const struct layer_config *layer, struct rope_recipe defaults);
/* Returns its index in config->ropes. */
int32_t add_rope(struct reader *reader, struct config *config, struct rope_recipe recipe);
