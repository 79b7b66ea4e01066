/* Renders for test_jinja2.py, with the model that its argument names. It reads a template and its variables,
 * each ended by NUL, and answers with a line of status and length, then the text or the message. */
#include "engine/include/voltaic.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv)
{
    voltaic_model *model;
    if (argc != 2 || voltaic_model_open(&model, argv[1], NULL))
        return 2;
    char *source = NULL, *variables = NULL;
    size_t source_room = 0, variables_room = 0;
    while (getdelim(&source, &source_room, 0, stdin) > 0 &&
           getdelim(&variables, &variables_room, 0, stdin) > 0) {
        voltaic_chat_options options;
        voltaic_chat_defaults(&options, sizeof options);
        options.chat_template = source;
        char *text;
        size_t n_bytes;
        voltaic_error error;
        voltaic_status status = voltaic_chat_render(model, variables, strlen(variables), &options, &text,
                                                    &n_bytes, NULL, NULL, &error);
        if (status)
            n_bytes = strlen(error.message);
        printf("%d %zu\n", status, n_bytes);
        fwrite(status ? error.message : text, 1, n_bytes, stdout);
        fflush(stdout);
        voltaic_free(text);
    }
    free(source);
    free(variables);
    voltaic_model_close(model);
    return 0;
}
