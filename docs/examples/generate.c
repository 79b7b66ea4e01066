/* Continues a prompt, and prints the text as it comes. */
#include <stdio.h>
#include <string.h>
#include <voltaic.h>

static int32_t print_text(void *stream, const voltaic_event *event)
{
    /* A failed write cancels the request. */
    return fwrite(event->text, 1, event->n_text_bytes, stream) != event->n_text_bytes || fflush(stream);
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fputs("usage: generate MODEL PROMPT\n", stderr);
        return 2;
    }
    voltaic_request_options options;
    voltaic_request_defaults(&options, sizeof options);
    options.max_tokens = 64;
    options.seed = 1;

    voltaic_model *model = NULL;
    voltaic_context *context = NULL;
    voltaic_error error;
    int failed = voltaic_model_open(&model, argv[1], &error) ||
                 voltaic_model_load(model, NULL, NULL, &error) ||
                 voltaic_context_open(&context, model, NULL, &error) ||
                 voltaic_generate(context, argv[2], strlen(argv[2]), VOLTAIC_ADD_SPECIAL, &options,
                                  print_text, stdout, &error);
    if (failed)
        fprintf(stderr, "%s\n", error.message);
    voltaic_context_close(context);
    voltaic_model_close(model);
    return failed;
}
