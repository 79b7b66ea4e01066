/* The operation half of the seam. Operations enqueue work; they never allocate or wait.
 *
 * Pointers are to device memory. Activations are dense FP32 rows, aligned to 256 bytes, with room for the
 * shape's bound on rows. No operation writes a padding row. The layouts of weights, KV pages and scratch
 * memory are the back end's own. Scratch needs no initial value and holds nothing between operations. */
#pragma once

#include "gguf/blocks.h"
#include "kernels/card.h"
#include "kernels/expert_cache.h"
#include "kernels/step.h"

/* For a function that kernels call too. */
#ifdef __CUDACC__
#define SEAM_FUNCTION static inline __host__ __device__
#else
#define SEAM_FUNCTION static inline
#endif

enum { MATRIX_ROW_GROUP = 32, MATRIX_CUT_ROWS = 128, MAX_PRODUCTS = 4, CONV_TAPS = 4, HEAD_NORM_WIDTH = 128 };

/* gelu(x) = x · σ(GELU_LINEAR · x + GELU_CUBIC · x³), which is its tanh form. */
#define GELU_LINEAR 1.5957691216F
#define GELU_CUBIC (0.044715F * GELU_LINEAR)
#define CLAMPED_LINEAR 1.702F
#define CLAMPED_LIMIT 7.0F

/* What a gate g makes of a value u. */
enum activation {
    ACTIVATION_SILU,    /* u · g · σ(g) */
    ACTIVATION_GELU,    /* u · gelu(g) */
    ACTIVATION_SIGMOID, /* u · σ(g) */
    ACTIVATION_CLAMPED, /* (u + 1) · g · σ(CLAMPED_LINEAR · g), with |u| and g held to at most CLAMPED_LIMIT
                         */
};

/* n_out rows of n_in values, in the layout that `repack` makes. */
struct matrix {
    void *data;
    enum tensor_type type;
    int32_t n_in, n_out;
    bool is_on_host; /* in pinned memory, which only `repack` and an expert cache may touch */
};

/* Some rows of a matrix, from a multiple of MATRIX_CUT_ROWS on. They serve any matmul without `blas`. */
static inline struct matrix matrix_rows(struct matrix matrix, int32_t first, int32_t n_rows)
{
    matrix.data = (char *)matrix.data + first * type_bytes(matrix.type, matrix.n_in);
    matrix.n_out = n_rows;
    return matrix;
}

/* out[r] = row of `table` for the token of row r. */
struct embed_op {
    float *out;
    struct matrix table;
    const int32_t *next_tokens; /* [slot][NARROW_ROWS] */
    struct step step;
};

/* Rows formed from x, in this order:
 *   u = x[picks ? picks[r].row : r]
 *   u = norm ⊙ u / sqrt(mean(u²) + epsilon)     if norm is set; each run of norm_width values by itself
 *   u = the activation of u and gate[r]         if gate is set; a clamped one goes with no norm */
struct input {
    const float *x;
    const struct step_output *picks;
    const float *norm; /* [norm_width] */
    const float *gate;
    enum activation activation;
    int32_t width;
    int32_t norm_width; /* for a matmul, the whole width or HEAD_NORM_WIDTH */
    float epsilon;
    int32_t max_rows;
    const int32_t *n_rows;
    int32_t x_gap, gate_gap; /* values to skip from the end of a row to the next; multiples of 4 */
};

/* An adapter's term of a product: scale · b · (a · input). Its rank is at most the input's width. */
struct low_rank {
    struct matrix a, b;
    const float *scale;
};

/* out[r] = scale · weight · input[r] + bias + the adapters' terms (+ out[r], with `accumulate`).
 * No out overlaps the input. If the weight heads a stack, so do all the others, and scales and biases are
 * [expert] and [expert][n_out]. */
struct product {
    float *out;
    struct matrix weight;
    const float *bias; /* [n_out], or NULL */
    bool accumulate;
    bool is_late; /* a delta_net comes next, and `out` need only be complete with that */
    int32_t n_adapters;
    const float *scale;              /* or NULL */
    const struct low_rank *adapters; /* in host memory, which outlasts the work */
};

/* A stack's product with one expert's scale and bias. */
SEAM_FUNCTION struct product of_expert(struct product product, size_t expert)
{
    product.scale = product.scale ? product.scale + expert : NULL;
    product.bias = product.bias ? product.bias + expert * product.weight.n_out : NULL;
    return product;
}

struct matmul_op {
    struct input input;
    struct product products[MAX_PRODUCTS];
    int32_t n_products;
    void *scratch; /* matmul_scratch_bytes(max_rows, width) */
    /* If set, all but F32 weights go to the tensor cores, as FP16. Padding rows may then be written. */
    struct blas *blas;
    struct matrix upcoming; /* a hint, if it has data: the weights that will be read next */
    bool reads_once; /* a hint: even small weights are read once for all rows, so that a check reaches those
                        kernels */
    float *reduced;  /* [row][rank], for the adapters */
    /* If above 1, a row of x has so many inputs side by side, each for an equal share of a weight's rows. The
     * input is then plain, with no gaps, and there is one product, and no `blas` or adapter. A card needs
     * shares of whole MATRIX_CUT_ROWS, and the scratch of n_heads times the width, which it first rounds up
     * to 256. */
    int32_t n_heads;
};

/* Matrices of one shape and type lie this far apart when they form a stack. */
static inline size_t stack_pitch(size_t matrix_bytes)
{
    return (matrix_bytes + 255) / 256 * 256;
}

/* Each row uses n_used of n_experts feed-forward networks, which go from `width` values to n_hidden and back.
 */
struct experts_shape {
    int32_t n_experts, n_used, width, n_hidden;
};

/* How a row chooses its n_used experts T and their weights w:
 *   π = the softmax of all its scores, or σ of each
 *   T = those of greatest π + choice_bias, in that order and the lower index first among equals
 *   w = gain · π, divided by Σ_T π unless `keeps_sum`
 * All zeros give a softmax over the greatest scores. A score that is NaN makes the weights NaN. With several
 * groups of consecutive experts, T comes from the n_used_groups whose two best have the greatest sum. */
struct routing {
    bool is_sigmoid, keeps_sum;
    float gain; /* 0: none */
    int32_t n_groups, n_used_groups;
};

enum { MAX_EXPERT_GROUPS = 32, MAX_FILLERS = 15 /* rows that a back end may add to an expert's */ };

struct guess {
    const float *scores; /* or NULL */
    struct matrix gate, up, down;
};

/* With u = input[r], and FFN(u) = down · the activation of up · u and gate · u:
 *   out[r] += Σ_{e ∈ T} w_e · FFN_e(u), summed in T's order
 *   out[r] += σ(shared_scores[r]) · FFN_shared(u)      with `has_shared`; the factor is 1 without such scores
 * out may be the input's x. */
struct experts_op {
    float *out;
    bool overwrites;     /* out counts as 0 */
    struct input input;  /* with no picks or gate, but the experts' activation */
    const float *scores; /* [row][n_experts] */
    struct routing routing;
    const float *choice_bias; /* [n_experts], or NULL */
    void *choices;            /* choices_bytes of scratch */
    /* Each heads a stack, and has no out. If up has no rows, they follow the gate's, from a multiple of
     * MATRIX_ROW_GROUP on. */
    struct product gate, up, down;
    bool has_shared;
    const float *shared_scores;
    struct product shared_gate, shared_up, shared_down; /* their outs are scratch too */
    float *reduced; /* for adapters: a rank of values for each choice and each filler */
    struct experts_shape shape;
    void *scratch;          /* experts_scratch_bytes, and no less than the shared expert's matmuls need */
    struct blas *blas;      /* for the shared expert, as in a matmul */
    struct matrix upcoming; /* likewise */
    /* The cache is for stacks on the host. It has a frame for each expert that a step can choose, or with
     * FETCH_AHEAD for all those of this layer and the one before. */
    struct expert_cache cache;
    int32_t cache_layer;
    enum fetching fetching;
    /* With FETCH_TO_KEEP, the first row's likely scores in the cache's next layer, and that layer's stacks.
     * The best of their n_used best that is absent is fetched after this layer's own, and that layer's
     * operation must follow. The cache must have frames for more than n_experts + n_used. */
    struct guess guess;
};

/* Whether the choice goes by the scores alone. */
static inline bool routes_plainly(const struct experts_op *op)
{
    struct routing way = op->routing;
    return !way.is_sigmoid && !way.keeps_sum && way.gain == 0 && way.n_groups <= 1 && !op->choice_bias;
}

/* In place: x = gain · scale · x, and then x = cap · tanh(x / cap), unless cap is 0 or x is not finite. */
struct rescale_op {
    float *x;
    float gain, cap;
    int32_t width, max_rows;
    const int32_t *n_rows;
    const float *scale; /* or NULL */
};

/* Query head h reads KV head h / (n_heads / n_kv_heads). */
struct attention_shape {
    int32_t n_heads, n_kv_heads, head_size;
    bool gated; /* each query head in q is followed by head_size values of its gate */
    enum tensor_type key_type, value_type; /* F16, Q8_0 or Q4_0 */
    /* Attention is latent if queries and keys go on for so many values, their tails. A key less its tail is
     * then also the value, so there is one KV head, of one type, and no cache of values. */
    int32_t tail_size;
};

SEAM_FUNCTION int32_t key_size(const struct attention_shape *shape)
{
    return shape->head_size + shape->tail_size;
}

/* A larger key is spread in strips, and a card also keeps and multiplies it in those. */
enum { MAX_WHOLE_HEAD = 256, STRIP_SIZE = 64 };

/* A quantized cache holds each head after hadamard(), which spreads an outlier over all its dimensions. */
static inline bool is_spread(enum tensor_type cache_type)
{
    return cache_type != TYPE_F16;
}

/* One layer's cache. A page of n bytes = kv_page_bytes(…) is at keys + page * n, and likewise for values. */
struct kv_cache {
    void *keys, *values;
    struct page_table pages;
};

static inline size_t kv_page_bytes(const struct attention_shape *shape, enum tensor_type type)
{
    return type_bytes(type, (size_t)PAGE_TOKENS * shape->n_kv_heads * key_size(shape));
}

/* One page in host memory: as the back end keeps it, and as [token][KV head][key_size] in GGUF's blocks. */
struct page_conversion {
    void *native, *plain;
    struct attention_shape shape;
    bool holds_values, to_plain;
};

/* Each head of q and k is normalised, if q_norm and k_norm are set, and rotated: pair i < n_pairs, which is
 * (2i, 2i + 1), or (i, i + n_pairs) with `halves`, turns by position · frequencies[i] / 2^64 of a circle and
 * is multiplied by `magnitude`. With a temperature, all of q is multiplied by 1 + temperature · ln(1 +
 * ⌊position / temperature_period⌋). q changes in place, and is spread if the keys are; k and v go to the
 * cache at each row's position. A shape of no query heads has no q, and one of no KV heads has only q.
 * In latent attention only k is normalised, without its tail, and the pairs are those of the tails. */
struct rope_store_op {
    float *q;
    const float *k, *v;
    const float *q_norm, *k_norm; /* [head_size] */
    float epsilon;
    const uint64_t *frequencies;
    int32_t n_pairs;
    bool halves;
    float magnitude, temperature;
    int32_t temperature_period;
    struct attention_shape shape;
    struct kv_cache cache;
    struct step step;
    bool normalises_values; /* with no weight; only if k is */
    float *q_tails;         /* [row][n_heads][tail_size]; a key has its tail behind it */
};

/* In sparse attention, a row sees n_chosen of the complete blocks of positions up to its own, and the
 * positions after the last of those. Zeros stand for dense attention. */
struct sparsity {
    int32_t block_size, n_chosen;
};

SEAM_FUNCTION int32_t count_seen(struct sparsity sparsity, int32_t position)
{
    int32_t n_blocks = (position + 1) / sparsity.block_size;
    return position + 1 -
           (n_blocks > sparsity.n_chosen ? n_blocks - sparsity.n_chosen : 0) * sparsity.block_size;
}

/* Chooses each row's blocks. `heads` has one KV head, no v, and F16 keys in plain pages, [token][head_size].
 * Its q is prepared as in rope_store. k is stored as it is, but a block's last position gets the block's key
 * instead: the mean of its k, each rounded as stored, then normalised, and rotated at the block's first
 * position. The blocks with the greatest Σ_h max(0, q_h · key) are chosen, the earlier first among equals.
 * They are listed in order of position, and then any incomplete block, each as page · PAGE_TOKENS + its place
 * in the page. */
struct index_op {
    struct rope_store_op heads;
    struct sparsity sparsity;
    int32_t *chosen; /* [row][n_chosen + 1]. With no query heads, nothing is chosen */
    void *scratch;   /* index_scratch_bytes */
};

/* out[r][h] = Σ_t softmax_t(scale · q[r][h] · k_t) v_t over t ≤ the row's position, ⊙ σ(gate) if gated.
 * With a window, t is also greater than that position less the window. A sink is one more score, whose value
 * is 0. Whatever the cache holds past a span's end, or before its first row's window, NaN included, has no
 * effect.
 */
struct attention_op {
    float *out; /* [row][n_heads][head_size] */
    const float *q;
    float scale;
    int32_t window;             /* 0: none */
    bool on_tensor_cores;       /* for spans of several rows, on a card */
    bool skip_unit_rescale;     /* changes no bit of the result */
    uint64_t *rescales_skipped; /* is added to */
    struct attention_shape shape;
    struct kv_cache cache;
    struct step step;
    void *scratch; /* attention_scratch_bytes */
    const float *q_tails;
    const float *sinks;       /* [n_heads], or NULL */
    struct sparsity sparsity; /* which goes with no window or tails */
    const int32_t *chosen;    /* by an index_op */
};

/* A row of qkv has channels [q: n_key_heads | k: n_key_heads | v: n_value_heads], head_size each. */
struct delta_shape {
    int32_t n_key_heads, n_value_heads, head_size;
    bool groups_heads; /* neighbouring value heads share a key head; otherwise they take turns at them */
};

static inline size_t delta_channels(const struct delta_shape *shape)
{
    return (size_t)(2 * shape->n_key_heads + shape->n_value_heads) * shape->head_size;
}

/* A half of a slot's log: qkv[CONV_TAPS - 1 + max_logged][channels], whose first rows are the last that the
 * state has taken in, and then gates[max_logged][alpha, beta][n_value_heads]. */
static inline size_t delta_log_floats(const struct delta_shape *shape, int32_t max_logged)
{
    return delta_channels(shape) * (CONV_TAPS - 1 + max_logged) +
           ((size_t)max_logged * 2 * shape->n_value_heads + 3) / 4 * 4;
}

/* A slot's state: M[n_value_heads][head_size][head_size], and then the two halves of its log. */
static inline size_t delta_state_floats(const struct delta_shape *shape, int32_t max_logged)
{
    return (size_t)shape->n_value_heads * shape->head_size * shape->head_size +
           2 * delta_log_floats(shape, max_logged);
}

/* Gated DeltaNet. For each row t of a span, in order, and value head h with its key head j:
 *   y[c] = silu(Σ_i conv[c][i] · qkv_{t-3+i}[c]);    q_j and k_j are divided by sqrt(Σ y² + epsilon)
 *   M ← M · exp(decay[h] · softplus(alpha[h] + alpha_bias[h]))          M is [v index][k index]
 *   M ← M + σ(beta[h]) · (v_h − M k_j) k_jᵀ
 *   out[h] = M q_j / sqrt(head_size)
 * The span's pending rows come first, from log[parity], and give no output. M is stored as it is before the
 * logged rows, which go to log[1 − parity]. Repeating a row gives the same bits as running it did.
 * A span at position 0 takes M and the rows before it as zero, whatever the slot holds, and logs no row. */
struct delta_net_op {
    float *out; /* [row][n_value_heads][head_size] */
    const float *qkv;
    const float *alpha, *beta; /* [row][n_value_heads] */
    const float *conv;         /* [channel][CONV_TAPS] */
    const float *decay, *alpha_bias;
    float epsilon;
    float *state; /* [slot][delta_state_floats] */
    struct delta_shape shape;
    struct step step;
    int32_t max_logged;
};

/* Rows of several residual streams, [row][n_streams][width]. The width is a multiple of 4. */
struct streams {
    float *values;
    int32_t n_streams, width;
    float epsilon;
    struct step step;
};

/* For each stream s of each row:
 *   X_s += 2 · σ(scores[s]) · result        if there is a result; without scores, X_s = result
 *   normed_s = rms(X_s; norm_s)             if there is a norm */
struct inject_op {
    struct streams streams;
    const float *result, *scores; /* [row][width], and [row][n_streams] */
    float *normed;
    const float *norm; /* [n_streams][width] */
};

/* out = Σ_s σ(gates_s) ⊙ X_s */
struct blend_op {
    float *out;
    struct streams streams;
    const float *gates;
};

/* Adds the embedding of a row's n-grams. For each stream s, with norms of [n_streams][width]:
 *   a = rms(keys_s; key_norm_s) · rms(X_s; query_norm_s) / sqrt(width)
 *   z = σ(sign(a) · sqrt(max(|a|, 1e-6))) · values,    and keys_s becomes rms(z; conv_norm_s)
 *   X_s += z + silu(Σ_i conv[c][i] · the new keys of the row (3 − i) · dilation before)
 * Keys before the start are 0. A half of a slot's log has the last 3 · dilation keys before its logged rows,
 * and then the logged ones. */
struct ngram_op {
    struct streams streams;
    float *keys;
    const float *values; /* [row][width] */
    const float *key_norm, *query_norm, *conv_norm;
    const float *conv; /* [n_streams · width][CONV_TAPS] */
    int32_t dilation;
    float *log; /* [slot][2][3 · dilation + max_logged][n_streams][width] */
    int32_t max_logged;
};

SEAM_FUNCTION float *ngram_log_row(const struct ngram_op *op, const struct step_span *span, int32_t parity,
                                   int32_t row)
{
    int32_t n_before = (CONV_TAPS - 1) * op->dilation;
    size_t half = (size_t)span->slot * 2 + parity, width = (size_t)op->streams.n_streams * op->streams.width;
    return op->log + (half * (n_before + op->max_logged) + n_before + row) * width;
}

/* Channel c of the new keys of a span's row t, which may lie before its first. */
SEAM_FUNCTION float ngram_input(const struct ngram_op *op, const struct step_span *span, int32_t t, size_t c)
{
    if (t >= 0)
        return op->keys[(size_t)(span->first_row + t) * op->streams.n_streams * op->streams.width + c];
    return span->position ? ngram_log_row(op, span, span->parity, span->n_pending + t)[c] : 0;
}

/* Gives each output of one piece a token, with its log-softmax under the unchanged logits. Piece 0 must run
 * first, since it also notes each row's token at its position in `tokens`.
 * To sample a token, with the span's `sampling`:
 *   1. The output's filter drops the tokens outside its mask, and adds its biases. A token that occurs in the
 *      last penalty_window positions, up to the row's own, then has its logit divided by repeat_penalty
 *      (multiplied, if not positive). One that occurs n > 0 times there, or from reply_start on if that is
 *      set, loses n · frequency_penalty and presence_penalty. With ban_stop_tokens, those tokens are dropped.
 *      If none is left, the token is 0.
 *   2. With temperature ≤ 0 the greatest logit wins, and on a tie the lowest id.
 *   3. Keep the top_k (if > 0); of those, the fewest whose softmax sums to top_p (if < 1); of those, the ones
 *      at least min_p times as likely as the first. Tokens that tie with a kept one are kept.
 *   4. The greatest (logit − the first's) / temperature + gumbel_noise(seed, the row's position, id) wins.
 * A draft is accepted if it is the token of the row before it, and so were all earlier drafts. The others'
 * results are TOKEN_REJECTED, and the span in the descriptor loses their rows. In a step with drafts, every
 * row samples. A span's last token goes to next_tokens[slot][draft], and is a valid id even where the logits
 * are not finite. The top log-probabilities are the greatest unchanged logits, the lower id first among
 * equals, if all are finite. */
struct sample_op {
    struct step_result *results;      /* [output] */
    struct step_result *top_logprobs; /* [output][MAX_TOP_LOGPROBS], with the shape's has_top_logprobs */
    const float *logits;              /* [output of the piece][n_vocab] */
    int32_t n_vocab;
    int32_t *tokens; /* [page][PAGE_TOKENS] */
    struct page_table pages;
    int32_t *next_tokens; /* [slot][NARROW_ROWS] */
    const int32_t *stop_tokens;
    int32_t n_stop_tokens;
    const int32_t *filters; /* words, with the shape's has_filters */
    const uint32_t *bases;  /* [base][mask_words(n_vocab)] */
    struct step step;       /* may have no outputs */
    void *scratch;          /* sample_scratch_bytes, for a piece's outputs */
    int32_t piece;
    int32_t draft; /* 0, unless the tokens are drafts: then their number, from 1 */
};

/* Writes the descriptor of a draft: for each span of `from`, which has sampled, one row that samples in the
 * same way. It lies n_skipped positions after the span's end, and has next_tokens[slot][n_skipped]. */
struct follow_op {
    struct step to, from; /* of `from`, only the counts and spans are read */
    int32_t n_skipped;
};

/* The input of an MTP block: out[r] = [rms(embedded[r]; embedding_norm), rms(h; hidden_norm)].
 * h is the hidden state at the position before the row's, or 0 at position 0. It comes from
 *  - rms(x[r − 1]; norm), or for a span's first row log[parity][n_pending]. Then log[1 − parity] gets the
 *    hidden states of the span's logged rows, after that of the position before them;
 *  - log[parity][n_pending] alone, if there is no x;
 *  - rms(x[r]; norm), if there is no log.
 * Without `norm`, h is that row of x as it is. It may have several streams, each of which makes a row of out.
 */
struct join_op {
    float *out; /* [row][stream][2][width] */
    const float *embedded, *x;
    const float *norm, *embedding_norm, *hidden_norm;
    float epsilon;
    int32_t width;
    float *log; /* [slot][2][1 + max_logged][stream][width] */
    int32_t max_logged;
    struct step step;
    int32_t n_streams; /* 0: one. hidden_norm has weights for each */
    int32_t *n_out;    /* if set, gets the rows of out */
};

/* sums[s] = Σ x[r] over the summed rows of span s, in order. */
struct sum_rows_op {
    float *sums;
    const float *x;
    int32_t width;
    struct step step;
};

struct op_table {
    /* Whether this back end has kernels for a shape. The error names what it lacks. */
    enum status (*check_attention)(const struct attention_shape *shape, struct error *err);
    enum status (*check_delta_net)(const struct delta_shape *shape, struct error *err);
    enum status (*check_sparsity)(const struct attention_shape *attention,
                                  const struct attention_shape *index, struct sparsity sparsity,
                                  struct error *err);
    enum status (*check_matrix)(const struct matrix *matrix, struct error *err);

    /* Scratch that is enough for the given bounds and for all smaller ones. */
    size_t (*matmul_scratch_bytes)(int32_t max_rows, int32_t width);
    size_t (*attention_scratch_bytes)(const struct device *device, const struct attention_shape *shape,
                                      int32_t max_rows);
    size_t (*index_scratch_bytes)(int32_t max_rows, int32_t max_blocks);
    size_t (*choices_bytes)(const struct experts_shape *shape, int32_t max_rows);
    size_t (*experts_scratch_bytes)(const struct experts_shape *shape, int32_t max_rows);
    size_t (*sample_scratch_bytes)(int32_t max_spans, int32_t max_outputs, int32_t n_vocab);

    size_t (*matrix_bytes)(const struct matrix *matrix);
    /* Takes rows as the file stores them. first_row is a multiple of MATRIX_ROW_GROUP, and so is n_rows,
     * unless they end the matrix. */
    void (*repack)(struct queue *queue, const struct matrix *matrix, const void *file_rows, int32_t first_row,
                   int32_t n_rows);

    void (*convert_page)(const struct page_conversion *conversion); /* at once, and losslessly */

    void (*embed)(struct queue *queue, const struct embed_op *op);
    void (*form_input)(struct queue *queue, float *out, const struct input *input); /* out may be x */
    /* out = scale · (out + input), where the scale may be NULL. */
    void (*add_input)(struct queue *queue, float *out, const struct input *input, const float *scale);
    void (*rescale)(struct queue *queue, const struct rescale_op *op);
    void (*matmul)(struct queue *queue, const struct matmul_op *op);
    void (*experts)(struct queue *queue, const struct experts_op *op);
    /* Later work waits for the fetch that the last call began. Then, unless op is NULL, one for its layer
     * begins, beside that work. A graph, and any work that is waited for, must end with none under way. */
    void (*fetch_ahead)(struct queue *queue, const struct experts_op *op);
    void (*rope_store)(struct queue *queue, const struct rope_store_op *op);
    void (*index)(struct queue *queue, const struct index_op *op);
    void (*attention)(struct queue *queue, const struct attention_op *op);
    void (*delta_net)(struct queue *queue, const struct delta_net_op *op);
    void (*inject)(struct queue *queue, const struct inject_op *op);
    void (*blend)(struct queue *queue, const struct blend_op *op);
    void (*ngram)(struct queue *queue, const struct ngram_op *op);
    void (*sample)(struct queue *queue, const struct sample_op *op);
    void (*follow)(struct queue *queue, const struct follow_op *op);
    void (*join)(struct queue *queue, const struct join_op *op);
    void (*sum_rows)(struct queue *queue, const struct sum_rows_op *op);

    /* Adds the nanoseconds since *clock to *total, unless total is NULL, and sets *clock to now. */
    void (*lap)(struct queue *queue, uint64_t *total, uint64_t *clock);

    const struct card_ops *card; /* NULL on the CPU */
};
