/* voltaic info, and --list-devices */
#include "cli/commands/commands.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { MAX_TENSOR_TYPES = 64 }; /* GGUF defines about forty */

static void print_text(const char *label, const char *text)
{
    char shown[1024];
    snprintf(shown, sizeof shown, "%s", text && *text ? text : "none");
    make_printable(shown);
    print("%-18s%s\n", label, shown);
}

/* Leaves out what the file lacks. */
static void print_count(const char *label, uint64_t count)
{
    if (count)
        print("%-18s%" PRIu64 "\n", label, count);
}

static void print_facts(const voltaic_model_info *facts)
{
    print_text("name:", facts->name);
    print_text("architecture:", facts->architecture);
    if (facts->is_reranker)
        print_text("purpose:", "reranking");
    print_text("file size:", format_size(facts->file_bytes).text);
    print_count("parameters:", facts->n_parameters);
    print_count("layers:", facts->n_layers);
    print_count("recurrent layers:", facts->n_recurrent_layers);
    print_count("MTP blocks:", facts->n_mtp_blocks);
    print_count("local layers:", facts->n_local_layers);
    print_count("window:", facts->window);
    print_count("embedding:", facts->n_embedding);
    print_count("feed-forward:", facts->n_feed_forward);
    print_count("experts:", facts->n_experts);
    print_count("experts used:", facts->n_used_experts);
    print_count("heads:", facts->n_heads);
    print_count("KV heads:", facts->n_kv_heads);
    print_count("head size:", facts->head_size);
    print_count("trained context:", facts->n_context);
    print_count("vocabulary:", facts->n_vocab);
    print_text("tokenizer:", facts->tokenizer);
    if (facts->bos >= 0)
        print("%-18s%d\n", "BOS token:", facts->bos);
    if (facts->eos >= 0)
        print("%-18s%d\n", "EOS token:", facts->eos);
}

static void print_adapters(const struct settings *settings)
{
    for (size_t i = 0; i < settings->n_adapters; i++) {
        char text[1024];
        snprintf(text, sizeof text, "%s, at strength %g", settings->adapters[i].path,
                 settings->adapters[i].strength);
        print_text("adapter:", text);
    }
}

static void print_sampling(const voltaic_model *model)
{
    voltaic_request_options options;
    voltaic_request_defaults(&options, sizeof options);
    voltaic_error error;
    if (voltaic_request_resolve(model, &options, &error))
        say("warning: %s", error.message);
    else
        print("%-18s--temp %g --top-k %d --top-p %g --min-p %g --repeat-penalty %g --repeat-last-n %d\n",
              "sampling:", options.temperature, options.top_k, options.top_p, options.min_p,
              options.repeat_penalty, options.repeat_last_n);
}

static enum outcome print_tensor_types(const voltaic_model *model, int32_t n_tensors)
{
    struct {
        voltaic_tensor_info first;
        int32_t n_tensors;
        uint64_t bytes;
    } types[MAX_TENSOR_TYPES] = {0};
    int n_types = 0;

    for (int32_t i = 0; i < n_tensors; i++) {
        voltaic_tensor_info tensor = {.size = sizeof tensor};
        voltaic_error error;
        if (voltaic_model_tensor(model, i, &tensor, &error))
            return library_failure(&error);
        int type = 0;
        while (type < n_types && strcmp(types[type].first.type_name, tensor.type_name) != 0)
            type++;
        if (type == MAX_TENSOR_TYPES)
            return complain(FAILED, "the model has more than %d tensor types", MAX_TENSOR_TYPES);
        if (type == n_types)
            types[n_types++].first = tensor;
        types[type].n_tensors++;
        types[type].bytes += tensor.bytes;
    }

    if (n_types)
        print("\n%-10s %8s %15s %12s\n", "type", "tensors", "bytes", "size");
    for (int type = 0; type < n_types; type++)
        print("%-10s %8d %15" PRIu64 " %12s\n", types[type].first.type_name, types[type].n_tensors,
              types[type].bytes, format_size(types[type].bytes).text);
    return SUCCEEDED;
}

static void print_stage(void *user, const voltaic_stage_info *stage)
{
    bool *has_heading = user;
    if (!*has_heading)
        print("\nplan: context %d, steps of up to %d tokens\nroom for -np %d --prefixes %d\n"
              "%-8s %12s %7s %12s %12s %12s %12s\n",
              stage->n_context, stage->chunk_rows, stage->n_parallel, stage->n_prefixes, "device",
              "first layer", "layers", "weights", "cache", "scratch", "free before");
    *has_heading = true;
    print("%-8s %12d %7d %12s %12s %12s %12s  %s\n", stage->device, stage->first_layer, stage->n_layers,
          format_size(stage->weight_bytes).text, format_size(stage->cache_bytes).text,
          format_size(stage->scratch_bytes).text, format_size(stage->free_bytes).text, stage->description);
    if (stage->n_offloaded_layers)
        print("%-8s experts of %d layer%s: %s of host memory, and %d slots in %s of the cache\n", "",
              stage->n_offloaded_layers, stage->n_offloaded_layers == 1 ? "" : "s",
              format_size(stage->host_bytes).text, stage->n_expert_slots,
              format_size(stage->expert_pool_bytes).text);
    if (stage->mtp_weight_bytes)
        print("%-8s MTP block: %s of the weights, and %s of the cache\n", "",
              format_size(stage->mtp_weight_bytes).text, format_size(stage->mtp_cache_bytes).text);
}

enum outcome command_info(const struct settings *settings, voltaic_model *model,
                          const voltaic_model_info *facts)
{
    print_facts(facts);
    print_adapters(settings);
    print_sampling(model);
    enum outcome outcome = print_tensor_types(model, facts->n_tensors);
    if (!outcome)
        outcome = flush_output(); /* so that the facts precede whatever the planner says */
    if (outcome)
        return outcome;

    bool has_heading = false;
    voltaic_error error;
    if (voltaic_model_plan(model, &settings->load, &settings->context, print_stage, &has_heading, &error))
        return library_failure(&error);
    return SUCCEEDED;
}

enum outcome print_devices(void)
{
    int32_t n_cards = 0;
    voltaic_error error;
    if (voltaic_card_count(&n_cards, &error))
        say("%s", error.message); /* no failure: there is still the CPU */
    for (int32_t i = 0; i < n_cards; i++) {
        voltaic_card_info card = {.size = sizeof card};
        if (voltaic_card_describe(i, &card, &error)) {
            print("CUDA%d: skipped, because %s\n", i, error.message);
            continue;
        }
        print("%s: %s at %s (sm_%d, %d SMs, %s, %s free)\n", card.name, card.description, card.pci_address,
              card.compute_capability, card.n_multiprocessors, format_size(card.total_bytes).text,
              format_size(card.free_bytes).text);
    }
    print("CPU\n");
    return SUCCEEDED;
}
