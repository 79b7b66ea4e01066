/* Prints a text's embedding, one value a line. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <voltaic.h>

static int print_embedding(voltaic_context *context, const voltaic_token *tokens, size_t n_tokens,
                           int32_t n_embedding, voltaic_error *error)
{
    float *embedding = calloc(n_embedding, sizeof *embedding);
    if (!embedding) {
        *error = (voltaic_error){VOLTAIC_ERROR_MEMORY, "out of memory for the embedding"};
        return 1;
    }
    int failed =
        voltaic_embed(context, tokens, n_tokens, VOLTAIC_POOL_AS_MODEL, embedding, n_embedding, error);
    for (int32_t i = 0; !failed && i < n_embedding; i++)
        printf("%f\n", embedding[i]);
    free(embedding);
    return failed;
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fputs("usage: embed MODEL TEXT\n", stderr);
        return 2;
    }
    voltaic_model *model = NULL;
    voltaic_context *context = NULL;
    voltaic_model_info info = {.size = sizeof info};
    voltaic_token *tokens = NULL;
    size_t n_tokens;
    voltaic_error error;
    int failed =
        voltaic_model_open(&model, argv[1], &error) || voltaic_model_describe(model, &info, &error) ||
        voltaic_tokenize(model, argv[2], strlen(argv[2]), VOLTAIC_ADD_SPECIAL, &tokens, &n_tokens, &error) ||
        voltaic_model_load(model, NULL, NULL, &error) ||
        voltaic_context_open(&context, model, NULL, &error) ||
        print_embedding(context, tokens, n_tokens, info.n_embedding, &error);
    if (failed)
        fprintf(stderr, "%s\n", error.message);
    voltaic_free(tokens);
    voltaic_context_close(context);
    voltaic_model_close(model);
    return failed;
}
