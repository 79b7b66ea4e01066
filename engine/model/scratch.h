/* What a stage needs only during a step. None of it grows with the context. */
#pragma once

#include "engine/model/caches.h"
#include "engine/model/weights.h"

/* The kernels that a card runs. */
struct route {
    int32_t tensor_rows; /* quantized matmuls of this many rows or more go to cuBLAS; 0: none do */
    bool tensor_attention;
};

/* Without cuBLAS, float weights get FP32 arithmetic, so it pays sooner for them. F16 needs no expanding.
 * BF16's takes as long as some 30 rows of that arithmetic, projected for a V100. */
enum { F16_TENSOR_ROWS = NARROW_ROWS + 1, BF16_TENSOR_ROWS = 32 };

struct scratch {
    struct step_result *results;      /* [output] */
    struct step_result *top_logprobs; /* [output][MAX_TOP_LOGPROBS] */
    struct step_result *drafts;       /* [draft][span] */
    void *descriptor, *descriptor_inbox, *draft_descriptor;
    float *residual; /* [row][residual_width], and after the shape's rows, [row][layer_embeddings_width] */
    float *inbox, *outbox;        /* likewise: the bridge's, where the stage has a neighbour */
    float *formed;                /* [row][width]: a matmul's input, with fusion off */
    float *reduced;               /* [row or choice][max_rank], for adapters */
    float *ngrams, *ngrams_inbox; /* [row][n_embedding]: their rows of the table, and the bridge's */
    struct {
        float *read, *written; /* [row][n_embedding]: a block's input and result */
        float *scores;         /* [row][n_streams]: how much of that result each stream takes */
    } block;                   /* in a model with several streams */
    int32_t *n_joined;         /* the rows of an MTP block's input */
    void *choices;             /* of experts */
    void *workspace;           /* the running operation's own */
    void *blas_memory;         /* on the tensor route */
    size_t blas_bytes;

    /* These share one block of memory, and pass/ gives their shapes. Each `out` is
     * [row][n_embedding], for a result that is normalised or weighted before it joins the residual. */
    struct {
        float *q, *k, *v, *gate, *mixed, *out;
        float *q_down, *heads, *q_tails; /* for latent attention */
        float *index_q, *index_k;
        int32_t *chosen; /* by the indexer */
    } attention;
    struct {
        float *normed, *down, *gates;
    } connection;
    struct {
        float *keys, *values;
    } ngram;
    struct {
        float *embedded, *joined;
        float *x; /* its residual, which lies after all that its mixer uses */
    } mtp;
    struct {
        float *qkv, *z, *alpha, *beta, *mixed, *out;
    } delta_net;
    struct {
        float *gate, *up, *scores, *shared_scores, *guessed_scores, *out, *both;
    } ffn;
    struct {
        float *logits, *normed, *sums;
        float *to_layers; /* on the first stage, before any of those */
    } end;
};

/* It serves every layer of the model, so that a stage's size does not depend on which it gets. */
void lay_out_scratch(struct arena *arena, struct scratch *scratch, const struct dimensions *dims,
                     const struct device *device, struct stage_range range, struct route route);
