#include "cli/commands/bench_output.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct summary {
    double mean, deviation;
};

static struct summary summarize(const double *rates, int32_t n_rates)
{
    double sum = 0, squares = 0;
    for (int32_t i = 0; i < n_rates; i++)
        sum += rates[i];
    double mean = sum / n_rates;
    for (int32_t i = 0; i < n_rates; i++)
        squares += (rates[i] - mean) * (rates[i] - mean);
    return (struct summary){mean, n_rates > 1 ? sqrt(squares / (n_rates - 1)) : 0};
}

static int label_width(const struct bench_output *output)
{
    int length = (int)strlen(basename(output->settings->model_path));
    return length > 30 ? length : 30;
}

static void print_heading(const struct bench_output *output)
{
    print("| %-*s | %10s | %10s | %-7s | %4s | %18s | %20s |\n| ", label_width(output), "model", "size",
          "params", "backend", "np", "test", "t/s");
    for (int i = 0; i < label_width(output); i++)
        print("-");
    print(" | ---------: | ---------: | ------- | ---: | -----------------: | -------------------: |\n");
}

static void print_row(const struct bench_output *output, struct bench_test test, struct summary rate)
{
    char name[48], rate_text[64];
    int length = snprintf(name, sizeof name, "%s%d", test.n_gen ? "tg" : "pp", test.n_prompt + test.n_gen);
    if (test.n_depth)
        snprintf(name + length, sizeof name - (size_t)length, " @ d%d", test.n_depth);
    snprintf(rate_text, sizeof rate_text, "%.2f ± %.2f", rate.mean, rate.deviation);

    double millions = (double)output->facts->n_parameters / 1e6;
    /* The last width is one over the heading's, since ± takes two bytes. */
    print("| %-*s | %10s | %8.2f %c | %-7s | %4d | %18s | %21s |\n", label_width(output),
          basename(output->settings->model_path), format_size(output->facts->file_bytes).text,
          millions < 1000 ? millions : millions / 1000, millions < 1000 ? 'M' : 'B', output->context->route,
          output->settings->context.n_parallel, name, rate_text);
}

static enum outcome add_result(struct bench_output *output, struct bench_test test, struct summary rate,
                               const double *rates)
{
    json_t *samples = json_array();
    for (int32_t i = 0; i < output->settings->bench.repetitions; i++)
        if (json_array_append_new(samples, json_real(rates[i]))) {
            json_decref(samples);
            return out_of_memory();
        }
    json_t *result = json_pack(
        "{s:i, s:i, s:i, s:i, s:i, s:s, s:f, s:f, s:f, s:o}", "n_prompt", test.n_prompt, "n_gen", test.n_gen,
        "n_depth", test.n_depth, "n_parallel", output->settings->context.n_parallel, "n_ubatch",
        output->context->chunk_rows, "route", output->context->route, "avg_ts", rate.mean, "stddev_ts",
        rate.deviation, "tokens_per_round", test.tokens_per_round, "samples_ts", samples);
    return json_array_append_new(output->results, result) ? out_of_memory() : SUCCEEDED;
}

enum outcome bench_output_start(struct bench_output *output, const struct settings *settings,
                                const voltaic_model_info *facts, const voltaic_context_info *context)
{
    *output = (struct bench_output){.settings = settings, .facts = facts, .context = context};
    if (!strcmp(settings->bench.format, "json")) {
        output->results = json_array();
        return output->results ? SUCCEEDED : out_of_memory();
    }
    print_heading(output);
    return flush_output();
}

enum outcome bench_output_add(struct bench_output *output, struct bench_test test, const double *rates)
{
    struct summary rate = summarize(rates, output->settings->bench.repetitions);
    if (output->results)
        return add_result(output, test, rate, rates);
    print_row(output, test, rate);
    return flush_output();
}

enum outcome bench_output_finish(struct bench_output *output, enum outcome outcome)
{
    if (!outcome && output->results) {
        char *text = json_dumps(output->results, JSON_INDENT(2) | JSON_REAL_PRECISION(9));
        if (text)
            print("%s\n", text);
        outcome = text ? flush_output() : out_of_memory();
        free(text);
    }
    json_decref(output->results);
    return outcome;
}
