/* Tells the scheduler which tokens a request may sample: by its grammar, its budget for reasoning, and its
 * biases. */
#include "engine/runtime/context.h"
#include "engine/text/grammar/matcher.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* How far a reply has come. */
struct place {
    grammar_state state;
    struct reasoning reasoning;
    size_t n_closed; /* the tokens that have been forced so far, while the reasoning is being ended */
};

struct constrainer {
    const voltaic_guide *guide;
    struct grammar_matcher *matcher; /* NULL if there is only a budget */
    struct place sampled, drafted;
    grammar_state in_reasoning; /* valid until the first commit */
    uint32_t mask[];
};

/* ---- Places ---- */

/* The budget is spent, and the next token must be of the closing marker. */
static bool must_close(const voltaic_guide *guide, const struct place *place)
{
    const struct reasoning *reasoning = &place->reasoning;
    return place->n_closed ||
           (reasoning->phase == IN_REASONING && guide->reasoning_budget >= 0 &&
            reasoning->n_tokens >= guide->reasoning_budget && !reasoning_is_within_character(reasoning));
}

static enum status advance(struct constrainer *c, struct place *place, int32_t token, struct error *err)
{
    enum reply_phase before = place->reasoning.phase;
    if (must_close(c->guide, place) && token != c->guide->closing[place->n_closed++])
        place->state = GRAMMAR_REJECTED;
    place->n_closed %= c->guide->n_closing;
    reasoning_advance(&place->reasoning, &c->guide->syntax, token);
    if (c->matcher && grammar_advance(c->matcher, &place->state, token, err))
        return err->status;
    /* The answer might begin with the marker too, but the parser takes it for reasoning. */
    if (before == BEFORE_REASONING && place->reasoning.phase == IN_REASONING &&
        place->state != GRAMMAR_REJECTED)
        place->state = c->in_reasoning;
    return STATUS_OK;
}

static enum status write_mask(struct sequence *sequence, int32_t n_drafts, const uint32_t **mask)
{
    struct request *request = (struct request *)sequence;
    struct constrainer *c = request->constrainer;
    struct place *place = &c->drafted;
    if (request->failure.status) /* at a draft, but the matcher is of no more use */
        return request->failure.status;
    if (!n_drafts)
        *place = c->sampled;
    else if (advance(c, place, sequence->drafts[n_drafts - 1], &request->failure))
        return request->failure.status;

    *mask = c->mask;
    if (must_close(c->guide, place)) {
        int32_t token = c->guide->closing[place->n_closed];
        memset(c->mask, 0, mask_words(c->guide->model->config.n_vocab) * sizeof *c->mask);
        c->mask[token / 32] = UINT32_C(1) << token % 32;
    } else if (c->matcher) {
        return grammar_mask(c->matcher, c->mask, place->state, &request->failure);
    } else {
        *mask = NULL;
    }
    return STATUS_OK;
}

static int32_t write_forced(struct sequence *sequence, int32_t *tokens, int32_t most)
{
    struct request *request = (struct request *)sequence;
    struct constrainer *c = request->constrainer;
    int n_tokens = 0;
    if (!c->matcher || request->failure.status ||
        grammar_forced(c->matcher, tokens, &n_tokens, most, c->sampled.state, &request->failure))
        return 0;
    return n_tokens;
}

/* ---- Sampled tokens ---- */

static int compare_biases(const void *a, const void *b)
{
    const struct bias *first = a, *second = b;
    return (first->token > second->token) - (first->token < second->token);
}

static bool is_banned(const struct request *request, int32_t token)
{
    const struct bias *bias = request->biases
                                  ? bsearch(&(struct bias){.token = token}, request->biases,
                                            request->sequence.n_biases, sizeof *bias, compare_biases)
                                  : NULL;
    return bias && bias->value == -INFINITY;
}

/* Ending here needs no end token, which ignore_eos or a bias may have banned. */
static enum status check_completion(struct constrainer *c, bool *is_complete, struct error *err)
{
    const voltaic_model *model = c->guide->model;
    if (!grammar_is_final(c->matcher, c->sampled.state))
        return STATUS_OK;
    if (grammar_mask(c->matcher, c->mask, c->sampled.state, err))
        return err->status;
    for (int32_t i = 0; i < model->blueprint.n_stop_tokens; i++)
        c->mask[model->stop_tokens[i] / 32] &= ~(UINT32_C(1) << model->stop_tokens[i] % 32);
    int32_t n_words = mask_words(model->config.n_vocab), n_empty = 0;
    while (n_empty < n_words && !c->mask[n_empty])
        n_empty++;
    *is_complete = n_empty == n_words;
    return STATUS_OK;
}

enum status accept_token(struct request *request, int32_t token, bool *is_complete)
{
    struct constrainer *c = request->constrainer;
    struct error *err = &request->failure;
    *is_complete = false;
    if (err->status || (c && advance(c, &c->sampled, token, err)))
        return err->status;
    if (is_banned(request, token) || (c && c->sampled.state == GRAMMAR_REJECTED))
        return fail(err, ERR_ARGUMENT,
                    "no token may come at place %d of the reply: biases or ignore_eos ban all %s",
                    request->sequence.n_sampled, c ? "that the constraint allows" : "of them");
    if (!c || !c->matcher)
        return STATUS_OK;
    if (c->sampled.reasoning.phase != BEFORE_REASONING)
        grammar_commit(c->matcher, &c->sampled.state);
    return check_completion(c, is_complete, err);
}

/* ---- Setting up ---- */

/* The tokens that the file suppresses are banned as if by the request. The scheduler wants each token once,
 * so its biases are added up. */
static enum status copy_biases(struct request *request, const voltaic_request_options *options,
                               const voltaic_model *model, struct error *err)
{
    const struct tokenizer_facts *facts = model->tokenizer ? tokenizer_facts(model->tokenizer) : NULL;
    int32_t n_vocab = model->config.n_vocab,
            n_suppressed = facts && options->max_tokens ? facts->n_suppressed : 0;
    size_t n_biases = options->n_biases;
    if (!n_biases && !n_suppressed)
        return STATUS_OK;
    if (n_biases > (size_t)(MAX_BIASES - n_suppressed))
        return fail(err, ERR_LIMIT, "%zu biases pass the limit of %d", n_biases, MAX_BIASES - n_suppressed);
    if (n_biases && !options->biases)
        return fail(err, ERR_ARGUMENT, "n_biases is %zu, but biases is NULL", n_biases);
    struct bias *biases = request->biases = calloc(n_biases + n_suppressed, sizeof *biases);
    if (!biases)
        return fail(err, ERR_MEMORY, "out of memory for the biases");
    for (size_t i = 0; i < options->n_biases; i++) {
        voltaic_bias given = options->biases[i];
        if (given.token < 0 || given.token >= n_vocab)
            return fail(err, ERR_ARGUMENT, "a bias is for token %d, but the model's ids are 0 to %d",
                        given.token, n_vocab - 1);
        if (!(fabsf(given.value) <= 1e30F) && given.value != -INFINITY)
            return fail(err, ERR_ARGUMENT,
                        "the bias of token %d is %g, but must be from -1e30 to 1e30, or -inf", given.token,
                        given.value);
        biases[i] = (struct bias){given.token, given.value};
    }
    for (int32_t i = 0; i < n_suppressed; i++)
        if (facts->suppressed[i] < n_vocab)
            biases[n_biases++] = (struct bias){facts->suppressed[i], -INFINITY};
    qsort(biases, n_biases, sizeof *biases, compare_biases);
    int32_t last = 0;
    for (size_t i = 1; i < n_biases; i++)
        if (biases[i].token == biases[last].token)
            biases[last].value += biases[i].value;
        else
            biases[++last] = biases[i];
    request->sequence.biases = biases;
    request->sequence.n_biases = n_biases ? last + 1 : 0;
    return STATUS_OK;
}

enum status constrain(struct request *request, const voltaic_model *model, enum reply_phase phase,
                      const voltaic_request_options *options, struct error *err)
{
    _Static_assert((int)VOLTAIC_MAX_BIASES == (int)MAX_BIASES, "a filter holds a request's biases");
    static const struct constraint constraint = {write_mask, write_forced};
    const voltaic_guide *guide = request->guide;
    if (copy_biases(request, options, model, err))
        return err->status;
    if (!guide || (!guide->grammar.grammar && guide->reasoning_budget < 0))
        return STATUS_OK;

    struct constrainer *c = request->constrainer =
        calloc(1, sizeof *c + mask_words(model->config.n_vocab) * sizeof *c->mask);
    if (!c)
        return fail(err, ERR_MEMORY, "out of memory for a constraint");
    c->guide = guide;
    c->sampled = (struct place){.state = c->in_reasoning = !GRAMMAR_REJECTED, .reasoning.phase = phase};
    request->sequence.constraint = &constraint;
    if (!guide->grammar.grammar)
        return STATUS_OK;
    if (grammar_matcher_open(&c->matcher, &c->in_reasoning, guide->grammar.grammar, err))
        return err->status;
    c->sampled.state = c->in_reasoning;
    if (grammar_advance(c->matcher, &c->sampled.state, guide->grammar.selectors[phase], err))
        return err->status;
    return grammar_advance(c->matcher, &c->in_reasoning, guide->grammar.selectors[IN_REASONING], err);
}

void constrainer_close(struct constrainer *constrainer)
{
    if (constrainer)
        grammar_matcher_close(constrainer->matcher);
    free(constrainer);
}
