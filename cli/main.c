#include "cli/args/flags.h"
#include "cli/commands/commands.h"
#include "cli/common/guide.h"
#include "cli/hub/hub.h"

#include <strings.h>

#define TEXT_USAGE "-m MODEL [-p TEXT | -f FILE]"

static const struct command commands[] = {
    {"run", RUN, command_run, TEXT_USAGE, "Continue a raw prompt, and print the new text as it comes"},
    {"chat", CHAT, command_chat, "-m MODEL [-sys TEXT] [-p TEXT | -f FILE | --messages FILE.json]",
     "Reply through the model's chat template; on a terminal, converse"},
    {"batch", BATCH, command_batch, "-m MODEL -i IN.jsonl -o OUT.jsonl",
     "Run a file of OpenAI Batch requests, or resume it"},
    {"serve", SERVE, command_serve, "-m MODEL [--host HOST] [--port N]",
     "Answer OpenAI's and Anthropic's APIs over HTTP"},
    {"score", SCORE, command_score, TEXT_USAGE, "Print a text's token count and perplexity"},
    {"tokenize", TOKENIZE, command_tokenize, TEXT_USAGE, "Print a text's token ids, one a line"},
    {"info", INFO, command_info, "-m MODEL", "Print a model's facts and memory plan, without loading it"},
    {"bench", BENCH, command_bench, "-m MODEL", "Measure prefill and generation, in tokens a second"},
    {"doctor", DOCTOR, command_doctor, "[-dev LIST] [-m MODEL]",
     "Measure each card, and check its kernels and links"},
    {0},
};

/* Whether -ngl is partial depends on the model, so the parser cannot tell. */
static enum outcome check_gpu_layers(const struct settings *settings, int32_t n_layers)
{
    const char *devices = settings->load.devices;
    bool agrees_with_cpu = settings->gpu_layers == 0 && devices && !strcasecmp(devices, "CPU");
    if (settings->gpu_layers < 0 || settings->gpu_layers >= n_layers || agrees_with_cpu)
        return SUCCEEDED;
    return complain(MISUSED,
                    "-ngl %d is not supported: all %d layers run on cards, or all on the CPU with -dev CPU",
                    settings->gpu_layers, n_layers);
}

/* The library would refuse too, but only after the load. */
static enum outcome check_purpose(const struct settings *settings, const voltaic_model_info *facts)
{
    if (!facts->is_reranker || !(settings->command->bit & (RUN | CHAT | SCORE | BENCH)))
        return SUCCEEDED;
    return complain(FAILED,
                    "%s is a reranker, which %s cannot use; send /v1/rerank requests to batch or serve",
                    settings->model_path, settings->command->name);
}

static enum outcome add_adapters(const struct settings *settings, voltaic_model *model)
{
    voltaic_error error;
    for (size_t i = 0; i < settings->n_adapters; i++)
        if (voltaic_model_add_adapter(model, settings->adapters[i].path, settings->adapters[i].strength,
                                      &error))
            return library_failure(&error);
    return SUCCEEDED;
}

/* Before the load, so that a malformed key is found at once. bench does the same work for every file. */
static enum outcome resolve_sampling(struct settings *settings, const voltaic_model *model)
{
    bool follows_file = settings->command->bit & (RUN | CHAT | BATCH | SERVE);
    voltaic_error error;
    if (voltaic_request_resolve(follows_file ? model : NULL, &settings->request, &error))
        return library_failure(&error);
    return SUCCEEDED;
}

static enum outcome execute_command(struct settings *settings)
{
    enum outcome outcome = settings->hub.model ? get_hub_model(settings) : SUCCEEDED;
    if (outcome)
        return outcome;
    if (!settings->model_path)
        return settings->command->execute(settings, NULL, NULL);
    voltaic_model *model = NULL;
    voltaic_model_info facts = {.size = sizeof facts};
    voltaic_error error;
    if (voltaic_model_open(&model, settings->model_path, &error) ||
        voltaic_model_describe(model, &facts, &error))
        outcome = library_failure(&error);
    else
        outcome = check_gpu_layers(settings, facts.n_layers);
    if (!outcome)
        outcome = check_purpose(settings, &facts);
    if (!outcome)
        outcome = add_adapters(settings, model);
    if (!outcome)
        outcome = resolve_sampling(settings, model);
    if (!outcome)
        outcome = read_constraint_flags(settings, &facts);
    if (!outcome)
        outcome = settings->command->execute(settings, model, &facts);
    voltaic_model_close(model);
    return outcome;
}

static enum outcome execute(struct settings *settings)
{
    switch (settings->question) {
    case ASKS_HELP:
        print_help(commands, settings->command);
        return SUCCEEDED;
    case ASKS_VERSION:
        print("voltaic %s\n", voltaic_version());
        return SUCCEEDED;
    case ASKS_DEVICES:
        return print_devices();
    default:
        return execute_command(settings);
    }
}

int main(int argc, char **argv)
{
    prepare_streams();
    catch_interrupts();

    struct settings settings;
    enum outcome outcome = settings_parse(&settings, commands, argc, argv);
    if (!outcome)
        outcome = execute(&settings);
    if (!outcome)
        outcome = flush_output();
    settings_free(&settings);
    return was_interrupted() ? complain(INTERRUPTED, "interrupted") : (int)outcome;
}
