/* voltaic tokenize */
#include "cli/commands/commands.h"
#include "cli/common/prompt.h"

enum outcome command_tokenize(const struct settings *settings, voltaic_model *model,
                              const voltaic_model_info *facts)
{
    (void)facts;
    struct prompt prompt;
    enum outcome outcome = read_prompt(&prompt, settings, model, SPECIAL_AS_TEXT);
    for (size_t i = 0; !outcome && i < prompt.n_tokens; i++)
        print("%d\n", prompt.tokens[i]);
    voltaic_free(prompt.tokens);
    return outcome;
}
