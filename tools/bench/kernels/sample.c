/* Sampling from Qwen3.5's vocabulary. The logits stay in the L2 cache, as a matmul leaves them there. */
#include "tools/bench/kernels/bench.h"

enum { VOCABULARY = 248320, POSITION = 100 };

static void enqueue_sample(struct queue *queue, const void *op, int copy)
{
    (void)copy;
    queue->device->ops->sample(queue, op);
}

static void run(struct bench *bench, const char *name, struct sampling sampling, int32_t n_spans)
{
    if (!begin_case(bench, "sample/%s/spans_%d", name, n_spans))
        return;
    int32_t pages_per_slot = POSITION / PAGE_TOKENS + 1;
    size_t n_logits = (size_t)n_spans * VOCABULARY;
    struct sample_op op = {
        .results = device_zeros(bench, n_spans * sizeof(struct step_result)),
        .logits = device_normals(bench, n_logits, 3),
        .n_vocab = VOCABULARY,
        .tokens = device_zeros(bench, sizeof(int32_t) * n_spans * pages_per_slot * PAGE_TOKENS),
        .pages = device_pages(bench, n_spans, pages_per_slot),
        .next_tokens = device_zeros(bench, n_spans * sizeof(int32_t[NARROW_ROWS])),
        .step = device_step(bench, n_spans, 1, POSITION, sampling),
        .scratch =
            device_zeros(bench, bench->device->ops->sample_scratch_bytes(n_spans, n_spans, VOCABULARY)),
    };
    measure(bench, &(struct work){enqueue_sample, &op, 1, 0, (double)(n_logits * sizeof(float)), UNIT_FFMA});
}

void bench_sample(struct bench *bench)
{
    const struct sampling greedy = {.top_p = 1};
    const struct sampling chat = {.temperature = 0.8F, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F};
    struct sampling penalized = chat;
    penalized.penalty_window = 64;
    penalized.repeat_penalty = 1.1F;

    run(bench, "greedy", greedy, 1);
    run(bench, "temperature", (struct sampling){.temperature = 0.8F, .top_p = 1}, 1);
    run(bench, "top_p", (struct sampling){.temperature = 0.8F, .top_p = 0.95F}, 1);
    run(bench, "top_k", chat, 1);
    run(bench, "penalties", penalized, 1);
    run(bench, "greedy", greedy, 32);
    run(bench, "top_k", chat, 32);
}
