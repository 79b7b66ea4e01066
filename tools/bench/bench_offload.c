/* Times a mixture with its experts resident, and then offloaded with expert caches of several sizes. */
#include "engine/runtime/model.h"
#include "kernels/stopwatch.h"
#include "tools/bench/timed_requests.h"

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { N_GENERATED = 256, N_CONTEXT = 32768 };

struct figures {
    double seconds, hits, misses, bytes, guesses, right_guesses;
};

struct pair {
    struct figures prefill, decode;
};

static void take_line(void *user, const voltaic_report_line *line)
{
    struct figures *figures = user;
    if (strcmp(line->name, "expert_hits") == 0)
        figures->hits = (double)line->count;
    else if (strcmp(line->name, "expert_misses") == 0)
        figures->misses = (double)line->count;
    else if (strcmp(line->name, "expert_bytes") == 0)
        figures->bytes = (double)line->count;
    else if (strcmp(line->name, "expert_guesses") == 0)
        figures->guesses = (double)line->count;
    else if (strcmp(line->name, "expert_guesses_right") == 0)
        figures->right_guesses = (double)line->count;
}

static struct figures time_request(voltaic_context *context, int32_t n_prompt, int32_t n_generated,
                                   unsigned short seed)
{
    struct workload work = {1, n_prompt, n_generated, 32000, (unsigned short[]){1, 2, seed}, seed};
    struct figures before, after;
    require(voltaic_context_report(context, take_line, &before, &error));
    double seconds = time_requests(context, work);
    require(voltaic_context_report(context, take_line, &after, &error));
    return (struct figures){seconds,
                            after.hits - before.hits,
                            after.misses - before.misses,
                            after.bytes - before.bytes,
                            after.guesses - before.guesses,
                            after.right_guesses - before.right_guesses};
}

static voltaic_context_options context_options(uint64_t expert_cache_bytes, bool guesses)
{
    voltaic_context_options options;
    voltaic_context_defaults(&options, sizeof options);
    options.n_context = N_CONTEXT;
    options.n_prefixes = 0;
    options.selectors =
        guesses ? "route=dp4a,prefix-reuse=off" : "route=dp4a,prefix-reuse=off,guess-experts=off";
    options.expert_pool_bytes = expert_cache_bytes;
    return options;
}

/* Each test follows an untimed one on other tokens, which captures its graphs and fills the cache. */
static struct pair time_context(voltaic_model *model, uint64_t expert_cache_bytes, bool guesses)
{
    voltaic_context_options options = context_options(expert_cache_bytes, guesses);
    voltaic_context *context;
    require(voltaic_context_open(&context, model, &options, &error));
    struct pair pair;
    time_request(context, N_PROMPT / 2, 1, 1);
    pair.prefill = time_request(context, N_PROMPT, 1, 2);
    time_request(context, 1, N_GENERATED / 4, 3);
    pair.decode = time_request(context, 1, N_GENERATED, 4);
    voltaic_context_close(context);
    return pair;
}

static void print_line(void *user, int32_t level, const char *line)
{
    (void)user, (void)level;
    puts(line);
}

static voltaic_model *load_model(const char *path, uint64_t budget_bytes)
{
    voltaic_load_options load;
    voltaic_load_defaults(&load, sizeof load);
    load.devices = "CUDA0";
    load.log = print_line;
    load.budget_bytes = budget_bytes;
    load.n_offloaded_layers = budget_bytes ? -1 : 0;
    voltaic_context_options options = context_options(0, true);
    voltaic_model *model;
    require(voltaic_model_open(&model, path, &error));
    require(voltaic_model_load(model, &load, &options, &error));
    return model;
}

static double hit_percent(struct figures figures)
{
    return 100 * figures.hits / (figures.hits + figures.misses);
}

static uint64_t read_mib(const char *text)
{
    char *end;
    long mib = strtol(text, &end, 10);
    if (end == text || *end || mib < 0 || mib > INT32_MAX)
        errx(2, "%s is not a count of MiB", text);
    return (uint64_t)mib << 20;
}

int main(int argc, char **argv)
{
    if (argc < 4 || !read_mib(argv[2]))
        errx(2, "usage: bench_offload MODEL BUDGET_MIB POOL_MIB...\nA pool of 0 takes all that is left");
    setlinebuf(stdout);
    voltaic_model *model = load_model(argv[1], 0);
    double link_rate;
    struct error err;
    if (time_link(model->plan.stages[0].device, true, &link_rate, &err))
        errx(1, "%s", err.message);
    struct pair resident = time_context(model, 0, true);
    printf("link %.1f GB/s; resident: pp%d %.0f t/s, tg%d %.1f t/s\n", link_rate * 1e-9, N_PROMPT,
           N_PROMPT / resident.prefill.seconds, N_GENERATED, N_GENERATED / resident.decode.seconds);
    voltaic_model_close(model);

    model = load_model(argv[1], read_mib(argv[2]));
    for (int i = 3; i < argc; i++) {
        struct pair offloaded = time_context(model, read_mib(argv[i]), false);
        struct figures guessing = time_context(model, read_mib(argv[i]), true).decode;
        double floor_seconds = resident.decode.seconds + offloaded.decode.bytes / link_rate;
        printf(
            "pool %5s: prefill %.0f t/s, %.1f %% of resident, %.1f %% hits; decode %.1f t/s, %.1f %% hits, "
            "%.0f MB a token, %.3f times resident + link\n",
            argv[i], N_PROMPT / offloaded.prefill.seconds,
            100 * resident.prefill.seconds / offloaded.prefill.seconds, hit_percent(offloaded.prefill),
            N_GENERATED / offloaded.decode.seconds, hit_percent(offloaded.decode),
            offloaded.decode.bytes / N_GENERATED * 1e-6, offloaded.decode.seconds / floor_seconds);
        printf("  with guesses: decode %.1f t/s, %.0f MB a token, %.1f guesses a token, %.1f %% right\n",
               N_GENERATED / guessing.seconds, guessing.bytes / N_GENERATED * 1e-6,
               guessing.guesses / N_GENERATED, 100 * guessing.right_guesses / guessing.guesses);
    }
    voltaic_model_close(model);
    return 0;
}
