/* voltaic's logits after each token, as raw FP32 [rows][vocab], for divergence.py. */
#include "engine/include/voltaic.h"
#include "tools/quality/logits_io.h"

int main(int argc, char **argv)
{
    char *end = NULL;
    long chunk_rows = argc == 6 || argc == 7 ? strtol(argv[5], &end, 10) : -1;
    if (chunk_rows < 0 || chunk_rows > MAX_IDS || *end)
        errx(2,
             "usage: voltaic-logits MODEL DEVICES KEY_TYPE VALUE_TYPE CHUNK_ROWS [SELECTORS] <IDS >LOGITS\n"
             "CHUNK_ROWS 1 measures the decode kernels; 0 lets the planner choose");
    static voltaic_token ids[MAX_IDS];
    int32_t n_ids = read_ids(ids);

    voltaic_load_options load;
    voltaic_load_defaults(&load, sizeof load);
    load.devices = argv[2];
    voltaic_context_options options;
    voltaic_context_defaults(&options, sizeof options);
    options.key_type = argv[3];
    options.value_type = argv[4];
    options.chunk_rows = (int32_t)chunk_rows;
    options.n_context = n_ids + 1;
    options.selectors = argc == 7 ? argv[6] : NULL;

    voltaic_error error;
    voltaic_model *model;
    voltaic_context *context;
    voltaic_model_info info = {.size = sizeof info};
    if (voltaic_model_open(&model, argv[1], &error) || voltaic_model_describe(model, &info, &error) ||
        voltaic_model_load(model, &load, &options, &error) ||
        voltaic_context_open(&context, model, &options, &error))
        errx(1, "%s", error.message);

    size_t n_logits = (size_t)n_ids * (size_t)info.n_vocab;
    float *logits = malloc(n_logits * sizeof *logits);
    if (!logits)
        err(1, "holding %zu logits", n_logits);
    if (voltaic_logits(context, ids, (size_t)n_ids, (size_t)n_ids, logits, n_logits, &error))
        errx(1, "%s", error.message);
    write_logits(logits, n_logits);

    free(logits);
    voltaic_context_close(context);
    voltaic_model_close(model);
    return 0;
}
