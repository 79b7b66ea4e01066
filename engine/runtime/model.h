/* What stands behind the model's handle. Once it is loaded, only its fingerprint, vocabulary and
 * context_bytes change. */
#pragma once

#include "engine/plan/plan.h"
#include "engine/plan/provider.h"
#include "engine/runtime/options.h"
#include "engine/text/grammar/vocabulary.h"
#include "engine/text/template/template.h"
#include "engine/text/tokenizer/tokenizer.h"

#include <pthread.h>

struct voltaic_model {
    char *path, *name, *architecture;
    struct gguf file;
    struct tokenizer *tokenizer; /* or NULL */
    int32_t *stop_tokens;        /* those of the tokenizer's that have a logit */
    float *rank_head;            /* a reranker's [2][n_embedding], for yes and no; otherwise NULL */
    struct config config;
    struct blueprint blueprint;
    struct error unrunnable; /* why the file, though it opened, cannot be planned */
    const struct device_provider
        *provider;                /* the installed cards, unless a test or a benchmark has put its own here */
    _Atomic uint64_t fingerprint; /* 0 until a state file needs it */
    pthread_mutex_t vocabulary_lock;
    struct grammar_vocabulary *vocabulary; /* NULL until a grammar needs it */

    /* Set by the load. */
    struct plan plan; /* has no stages before it */
    struct context_settings planned_for;
    struct selection selection;
    uint64_t n_uploads;
    void *memory[MAX_STAGES];
    struct arena experts[MAX_LAYERS]; /* in pinned memory, of the offloaded layers */
    struct end_weights ends[MAX_STAGES];
    struct mtp_weights mtp; /* if the plan uses a block */
    struct layer *layers;
    struct low_rank *terms; /* of the adapters, which the layers point into */

    pthread_mutex_t budget_lock;      /* so that two contexts are not promised the same bytes */
    size_t context_bytes[MAX_STAGES]; /* of all that are open */
};

bool ends_generation(const voltaic_model *model, int32_t token);

enum status need_tokenizer(const voltaic_model *model, struct error *err);

/* Fills the input's sources with the `given` template, or for NULL with the model's. */
enum status find_templates(struct template_input *input, const voltaic_model *model, const char *given,
                           struct error *err);

/* Does nothing for a model that is no reranker. */
enum status read_rank_head(voltaic_model *model, struct error *err);
enum status need_reranker(const voltaic_model *model, struct error *err);
/* The probability of yes, from the last row's final hidden state. */
float relevance_of(const voltaic_model *model, const float *hidden);

void model_unload(voltaic_model *model);
