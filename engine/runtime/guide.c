/* Compiles a guide, on any thread. */
#include "engine/runtime/guide.h"

#include <stdlib.h>

/* Only the first grammar of a model waits for the vocabulary, and no request ever takes this lock. */
static enum status need_vocabulary(voltaic_model *model, struct error *err)
{
    int32_t n_vocab = model->config.n_vocab;
    enum status status = STATUS_OK;
    pthread_mutex_lock(&model->vocabulary_lock);
    if (!model->vocabulary)
        status =
            grammar_vocabulary_open(&model->vocabulary, model->tokenizer,
                                    n_vocab ? n_vocab : tokenizer_facts(model->tokenizer)->n_tokens, err);
    pthread_mutex_unlock(&model->vocabulary_lock);
    return status;
}

/* A file without a template is no fault here: its replies are read in the format that fits any. */
static struct gguf_string template_of(const voltaic_model *model, const voltaic_guide_options *options)
{
    struct template_input input = {0};
    if (find_templates(&input, model, options->chat_template, &(struct error){0}))
        return (struct gguf_string){"", 0};
    return options->tools && input.tool_source.length ? input.tool_source : input.source;
}

static enum status compile(voltaic_guide *guide, voltaic_model *model, const voltaic_guide_options *given,
                           struct error *err)
{
    voltaic_guide_options options;
    voltaic_guide_defaults(&options, sizeof options);
    if (read_options(&options, given, err) || need_tokenizer(model, err))
        return err->status;
    if (options.reasoning_budget < -1)
        return fail(err, ERR_ARGUMENT, "reasoning_budget is %d, but must be -1 or more",
                    options.reasoning_budget);
    guide->is_chat = options.is_chat;
    guide->reasoning_budget = options.reasoning_budget;

    struct reply_demands demands = {.json_schema = options.json_schema,
                                    .regex = options.regex,
                                    .gbnf = options.grammar,
                                    .is_chat = options.is_chat,
                                    .template = template_of(model, &options),
                                    .tools = options.tools,
                                    .required_tool = options.required_tool,
                                    .requires_call = options.requires_call || options.required_tool,
                                    .allows_one_call = options.single_call,
                                    .holds_calls = options.whole_calls};
    struct reply_syntax *syntax = &guide->syntax;
    if (reply_syntax_open(syntax, &demands, model->tokenizer, err))
        return err->status;
    if ((syntax->binds_answer || syntax->enforces_calls) &&
        (need_vocabulary(model, err) ||
         reply_grammar_compile(&guide->grammar, syntax, &demands, model->vocabulary, err)))
        return err->status;
    return reply_closing_tokens(syntax, &guide->closing, &guide->n_closing, err);
}

static void guide_free(voltaic_guide *guide)
{
    grammar_close(guide->grammar.grammar);
    reply_syntax_close(&guide->syntax);
    free(guide->closing);
    free(guide);
}

voltaic_status voltaic_guide_compile(voltaic_guide **guide, const voltaic_model *model,
                                     const voltaic_guide_options *options, voltaic_error *error)
{
    if (guide)
        *guide = NULL;
    if (!guide || !model)
        return refuse_null(error, __func__);
    struct error err;
    voltaic_guide *made = calloc(1, sizeof *made);
    if (!made)
        return publish(error, fail(&err, ERR_MEMORY, "out of memory for the guide"), &err);
    made->n_references = 1;
    made->model = model;
    if (compile(made, (voltaic_model *)model, options, &err)) {
        guide_free(made);
        return publish(error, err.status, &err);
    }
    *guide = made;
    return VOLTAIC_OK;
}

voltaic_guide *guide_retain(const voltaic_guide *guide)
{
    voltaic_guide *shared = (voltaic_guide *)guide;
    shared->n_references++;
    return shared;
}

void voltaic_guide_close(voltaic_guide *guide)
{
    if (guide && !--guide->n_references)
        guide_free(guide);
}

voltaic_status voltaic_guide_describe(const voltaic_guide *guide, voltaic_guide_info *info,
                                      voltaic_error *error)
{
    if (!guide || !info)
        return refuse_null(error, __func__);
    const struct reply_format *format = guide->syntax.format;
    voltaic_guide_info ours = {
        .size = sizeof ours, .format = format->name, .call_id_length = format->id_length};
    struct error err;
    return publish(error, write_result(info, &ours, &err), &err);
}
