/* Runs one text through a model on the cards and on the CPU, and compares the logits. */
#include "engine/runtime/model.h"
#include "engine/doctor/internal.h"

#include <stdlib.h>
#include <string.h>

/* A prefill of this many rows takes the wide kernels of either route. */
enum { N_TOKENS = 200, N_ROWS = 32 };

/* Unrelated logits give 1.4. Rounding to int8 gives far less, even where it changes a choice of experts. */
static const double BOUND = 0.3;

static const char TEXT[] =
    "In 1800, Alessandro Volta stacked discs of zinc and copper, with cloth soaked in brine between the "
    "pairs. "
    "When he joined the two ends with a wire, a steady current flowed for as long as the cloth stayed wet. ";

struct comparison {
    const char *path;
    const struct device_provider *provider;
    voltaic_token tokens[N_TOKENS];
    size_t n_vocab;
    voltaic_error error;
};

/* The text, over and over. A file without a tokenizer gets any ids. */
static voltaic_status choose_tokens(struct comparison *c, const voltaic_model *model)
{
    voltaic_token *text = NULL;
    size_t n_text = 0;
    if (model->tokenizer &&
        voltaic_tokenize(model, TEXT, strlen(TEXT), VOLTAIC_ADD_SPECIAL, &text, &n_text, &c->error))
        return c->error.status;
    c->n_vocab = model->config.n_vocab;
    for (size_t i = 0; i < N_TOKENS; i++) {
        size_t at = i < n_text || n_text < 2 ? i : 1 + (i - 1) % (n_text - 1); /* any BOS comes once */
        c->tokens[i] = at < n_text ? text[at] : (voltaic_token)(noise_mix(i) % c->n_vocab);
    }
    free(text);
    return VOLTAIC_OK;
}

/* Gives N_ROWS rows for each of n_runs. The first run is a prefill, and the second goes a token at a time.
 * Returns NULL on failure. */
static float *run_model(struct comparison *c, const char *devices, int n_runs)
{
    voltaic_load_options load;
    voltaic_context_options options;
    voltaic_load_defaults(&load, sizeof load);
    voltaic_context_defaults(&options, sizeof options);
    load.devices = devices;
    options.n_context = options.chunk_rows = 256;
    options.n_prefixes = 0;
    options.drafters = "none";

    voltaic_model *model;
    if (voltaic_model_open(&model, c->path, &c->error))
        return NULL;
    model->provider = c->provider;
    bool has_failed = voltaic_model_load(model, &load, &options, &c->error) || choose_tokens(c, model);
    size_t n_floats = N_ROWS * c->n_vocab;
    float *logits = has_failed ? NULL : calloc(n_runs * n_floats, sizeof *logits);
    if (!has_failed && !logits)
        c->error = (voltaic_error){VOLTAIC_ERROR_MEMORY, "out of host memory for the logits"};
    for (int run = 0; logits && run < n_runs; run++, options.chunk_rows = 1) {
        voltaic_context *context;
        if (voltaic_context_open(&context, model, &options, &c->error) ||
            voltaic_logits(context, c->tokens, N_TOKENS, N_ROWS, logits + run * n_floats, n_floats,
                           &c->error)) {
            free(logits);
            logits = NULL;
        }
        voltaic_context_close(context);
    }
    voltaic_model_close(model);
    return logits;
}

/* The RMS of the differences, over that of the CPU's logits about their rows' means. */
static double relative_error(const float *got, const float *want, size_t n_vocab)
{
    double differences = 0, spread = 0;
    for (int row = 0; row < N_ROWS; row++, got += n_vocab, want += n_vocab) {
        double mean = 0;
        for (size_t i = 0; i < n_vocab; i++)
            mean += want[i] / (double)n_vocab;
        for (size_t i = 0; i < n_vocab; i++) {
            differences += ((double)got[i] - want[i]) * ((double)got[i] - want[i]);
            spread += (want[i] - mean) * (want[i] - mean);
        }
    }
    if (isnan(differences))
        return INFINITY;
    return differences > 0 ? sqrt(differences / spread) : 0;
}

enum status check_model(const char *path, const struct device_provider *provider, const char *cards,
                        voltaic_check_fn on_check, void *user, struct error *err)
{
    static const char *const names[] = {"model, prefill", "model, decode"};
    struct comparison c = {.path = path, .provider = provider};
    float *got = run_model(&c, cards, COUNT(names)), *want = got ? run_model(&c, "CPU", 1) : NULL;
    /* A rig's host often has less memory than its cards. */
    bool is_reported = want || (got && c.error.status == VOLTAIC_ERROR_MEMORY);
    for (int run = 0; is_reported && run < COUNT(names); run++) {
        voltaic_check check = {sizeof check, names[run], cards, .bound = BOUND,
                               .outcome = VOLTAIC_CHECK_SKIPPED};
        if (want) {
            check.error = relative_error(got + c.n_vocab * N_ROWS * run, want, c.n_vocab);
            check.outcome = check.error <= BOUND ? VOLTAIC_CHECK_PASSED : VOLTAIC_CHECK_FAILED;
        } else {
            check.reason = "the host has too little memory to run the model on the CPU";
        }
        on_check(user, &check);
    }
    free(got);
    free(want);
    return is_reported ? STATUS_OK
                       : fail(err, (enum status)c.error.status, "running the model: %s", c.error.message);
}
