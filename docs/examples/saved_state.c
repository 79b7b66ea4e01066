/* `save` writes the state after a prompt to a file. `resume` reads it, and generates from a prompt that
 * begins the same way without computing that part again. */
#include <stdio.h>
#include <string.h>
#include <voltaic.h>

static int32_t note_kept(void *kept, const voltaic_event *event)
{
    if (event->kind == VOLTAIC_EVENT_KEPT)
        *(voltaic_request *)kept = event->request;
    return 0;
}

static int save(voltaic_context *context, const char *path, const char *prompt, voltaic_error *error)
{
    voltaic_request_options options;
    voltaic_request_defaults(&options, sizeof options);
    options.max_tokens = 0;
    options.keep = VOLTAIC_KEEP_PROMPT;
    voltaic_request kept = 0;
    return voltaic_generate(context, prompt, strlen(prompt), VOLTAIC_ADD_SPECIAL, &options, note_kept, &kept,
                            error) ||
           voltaic_state_save(context, kept, path, error) || voltaic_state_release(context, kept, error);
}

static int32_t print_text(void *stream, const voltaic_event *event)
{
    if (event->kind == VOLTAIC_EVENT_DONE)
        fprintf(stderr, "%d of %d prompt tokens were cached\n", event->n_cached, event->n_prompt);
    return fwrite(event->text, 1, event->n_text_bytes, stream) != event->n_text_bytes || fflush(stream);
}

static int resume(voltaic_context *context, const char *path, const char *prompt, voltaic_error *error)
{
    voltaic_request_options options;
    voltaic_request_defaults(&options, sizeof options);
    options.max_tokens = 64;
    options.temperature = 0;
    return voltaic_state_load(context, path, NULL, error) ||
           voltaic_generate(context, prompt, strlen(prompt), VOLTAIC_ADD_SPECIAL, &options, print_text,
                            stdout, error);
}

int main(int argc, char **argv)
{
    if (argc != 5 || (strcmp(argv[1], "save") != 0 && strcmp(argv[1], "resume") != 0)) {
        fputs("usage: saved_state save|resume MODEL STATE_FILE PROMPT\n", stderr);
        return 2;
    }
    voltaic_model *model = NULL;
    voltaic_context *context = NULL;
    voltaic_error error;
    int failed = voltaic_model_open(&model, argv[2], &error) ||
                 voltaic_model_load(model, NULL, NULL, &error) ||
                 voltaic_context_open(&context, model, NULL, &error) ||
                 (strcmp(argv[1], "save") == 0 ? save : resume)(context, argv[3], argv[4], &error);
    if (failed)
        fprintf(stderr, "%s\n", error.message);
    voltaic_context_close(context);
    voltaic_model_close(model);
    return failed;
}
