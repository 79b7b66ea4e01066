/* Times a model on groups of one card's SMs, each behind a simulated link. docs/cards.md has the method. */
#include "tests/support/cards/simulated.h"
#include "tools/bench/timed_requests.h"

#include <err.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { N_GENERATED = 128, MAX_PROMPT = 1 << 20, N_SEQUENCES = 32 };

static const char USAGE[] =
    "usage: bench_cards MODEL GROUPS SMS TEST...\n"
    "A test is KIND:GB_PER_SECOND[:CHUNK_ROWS[:SELECTORS]], where a rate of 0 is no limit. The kinds:\n"
    "  load  as the first test only; without it the model loads with no limit\n"
    "  pp    prefill 8,192 tokens, or as many as follow: pp32768\n"
    "  tg    generate 128 tokens\n"
    "  many  generate 128 tokens in each of 32 sequences";

struct test {
    const char *kind;
    char selectors[128];
    double gb_per_second;
    int32_t n_prompt, chunk_rows;
};

static double read_number(const char *text, double least, double most)
{
    char *end;
    double number = strtod(text ? text : "0", &end);
    if (*end || !(number >= least && number <= most))
        errx(2, "%s", USAGE);
    return number;
}

static struct test read_test(char *text)
{
    struct test test = {.kind = strsep(&text, ":"), .n_prompt = N_PROMPT};
    if (strncmp(test.kind, "pp", 2) == 0 && test.kind[2]) {
        test.n_prompt = (int32_t)read_number(test.kind + 2, 1, MAX_PROMPT);
        test.kind = "pp";
    }
    test.gb_per_second = read_number(strsep(&text, ":"), 0, 1000);
    test.chunk_rows = (int32_t)read_number(strsep(&text, ":"), 0, N_PROMPT);
    /* The simulated cards are locked CMPs, unless a later selector says otherwise. */
    snprintf(test.selectors, sizeof test.selectors, "route=dp4a,prefix-reuse=off,%s", text ? text : "");
    return test;
}

static voltaic_context_options options_for(const struct test *test)
{
    voltaic_context_options options;
    voltaic_context_defaults(&options, sizeof options);
    options.n_context = test->n_prompt + N_GENERATED;
    options.chunk_rows = test->chunk_rows;
    options.n_parallel = strcmp(test->kind, "many") == 0 ? N_SEQUENCES : 1;
    options.selectors = test->selectors;
    return options;
}

/* The first call follows the plan and the allocations, and precedes the first upload. */
static int32_t note_start(void *start, uint64_t done_bytes, uint64_t total_bytes)
{
    (void)done_bytes, (void)total_bytes;
    if (*(double *)start == 0)
        *(double *)start = host_seconds();
    return 0;
}

static void time_load(voltaic_model *model, struct simulated_provider *provider, struct test test)
{
    struct card_names names = name_cards(provider->n_cards);
    voltaic_context_options options = options_for(&test);
    voltaic_load_options load;
    voltaic_load_defaults(&load, sizeof load);
    double start = host_seconds(), first_upload = 0, fullest_bytes = 0;
    load.devices = names.text;
    load.selectors = test.selectors;
    load.progress = note_start;
    load.user = &first_upload;
    provider->bytes_per_second = test.gb_per_second * 1e9;
    require(voltaic_model_load(model, &load, &options, &error));
    double end = host_seconds();

    for (int s = 0; s < provider->n_cards; s++) {
        const struct stage_plan *stage = &model->plan.stages[s];
        printf("%s: %d SMs, %d layers, %.3f GB\n", stage->device->name, stage->device->n_cores,
               stage->range.end_layer - stage->range.first_layer, (double)provider->link_bytes[s] * 1e-9);
        fullest_bytes = fmax(fullest_bytes, (double)provider->link_bytes[s]);
    }
    printf("load %s: %.2f s to open and plan, %.2f s to upload", test.selectors, first_upload - start,
           end - first_upload);
    if (provider->bytes_per_second > 0)
        printf("; the fullest link alone needs %.2f s", fullest_bytes / provider->bytes_per_second);
    printf("\n");
}

static uint64_t total_link_bytes(const struct simulated_provider *provider)
{
    uint64_t bytes = 0;
    for (int s = 0; s < provider->n_cards; s++)
        bytes += provider->link_bytes[s];
    return bytes;
}

static void time_test(voltaic_model *model, struct simulated_provider *provider, struct test test)
{
    bool prefills = strcmp(test.kind, "pp") == 0;
    if (!prefills && strcmp(test.kind, "tg") != 0 && strcmp(test.kind, "many") != 0)
        errx(2, "%s", USAGE);
    voltaic_context_options options = options_for(&test);
    voltaic_context_info info = {.size = sizeof info};
    voltaic_context *context;
    require(voltaic_context_open(&context, model, &options, &error));
    require(voltaic_context_describe(context, &info, &error));
    int32_t n_vocab = model->config.n_vocab,
            n_tokens = prefills ? test.n_prompt : info.n_parallel * N_GENERATED;

    /* The shortest run that captures the timed one's graphs. */
    provider->bytes_per_second = 0;
    int32_t n_warm = 2 * info.chunk_rows < test.n_prompt ? 2 * info.chunk_rows : test.n_prompt;
    static unsigned short random_state[3];
    struct workload work = {info.n_parallel, prefills ? n_warm : 1, prefills ? 1 : 4, n_vocab,
                            .random_state = random_state};
    time_requests(context, work);

    provider->bytes_per_second = test.gb_per_second * 1e9;
    uint64_t bytes_before = total_link_bytes(provider);
    work.n_prompt = prefills ? test.n_prompt : 1;
    work.n_generated = prefills ? 1 : N_GENERATED;
    double seconds = time_requests(context, work);
    printf("%-4s at %g GB/s, route %s, chunks of %d %s: %.1f t/s, %.0f link bytes a token\n", test.kind,
           test.gb_per_second, info.route, info.chunk_rows, test.selectors, n_tokens / seconds,
           (double)(total_link_bytes(provider) - bytes_before) / n_tokens);
    voltaic_context_close(context);
}

int main(int argc, char **argv)
{
    if (argc < 5)
        errx(2, "%s", USAGE);
    setlinebuf(stdout);
    /* Several cards' streams would not share a hardware queue, so give this card as many as it can have. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    struct simulated_provider provider = simulate_cards((int)read_number(argv[2], 1, MAX_STAGES), true);
    provider.n_sms = (int)read_number(argv[3], 0, 1024);

    voltaic_model *model;
    require(voltaic_model_open(&model, argv[1], &error));
    model->provider = &provider.base;
    int next = 4;
    bool times_load = strncmp(argv[next], "load", strlen("load")) == 0;
    time_load(model, &provider,
              times_load ? read_test(argv[next++]) : (struct test){"load", .n_prompt = N_PROMPT});
    for (; next < argc; next++)
        time_test(model, &provider, read_test(argv[next]));
    voltaic_model_close(model);
    return 0;
}
