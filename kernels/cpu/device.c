/* Opens a virtual device, and fills in the two tables of the seam. */
#include "kernels/cpu/cpu.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static enum status check_attention(const struct attention_shape *shape, struct error *err)
{
    if (shape->head_size < 1 || shape->n_kv_heads < 1 || shape->n_heads < 1 ||
        shape->n_heads % shape->n_kv_heads)
        return fail(err, ERR_UNSUPPORTED, "attention cannot share %d KV heads of size %d among %d heads",
                    shape->n_kv_heads, shape->head_size, shape->n_heads);
    const enum tensor_type types[] = {shape->key_type, shape->value_type};
    for (int i = 0; i < 2; i++) {
        if (types[i] != TYPE_F16 && types[i] != TYPE_Q8_0 && types[i] != TYPE_Q4_0)
            return fail(err, ERR_UNSUPPORTED, "the KV cache must be F16, Q8_0 or Q4_0");
        if (key_size(shape) % type_info(types[i])->block_values)
            return fail(err, ERR_UNSUPPORTED,
                        "a quantized cache needs a head size that is a multiple of 32, not %d; use F16",
                        key_size(shape));
    }
    return STATUS_OK;
}

static enum status check_delta_net(const struct delta_shape *shape, struct error *err)
{
    if (shape->head_size < 1 || shape->n_key_heads < 1 || shape->n_value_heads < 1)
        return fail(err, ERR_UNSUPPORTED, "DeltaNet cannot have %d key and %d value heads of size %d",
                    shape->n_key_heads, shape->n_value_heads, shape->head_size);
    return STATUS_OK;
}

static enum status check_sparsity(const struct attention_shape *attention,
                                  const struct attention_shape *index, struct sparsity sparsity,
                                  struct error *err)
{
    (void)attention, (void)index;
    if (sparsity.block_size < 1 || PAGE_TOKENS % sparsity.block_size || sparsity.n_chosen < 1)
        return fail(err, ERR_UNSUPPORTED,
                    "sparse attention cannot choose %d blocks of %d, which must divide %d", sparsity.n_chosen,
                    sparsity.block_size, PAGE_TOKENS);
    return STATUS_OK;
}

static enum status check_matrix(const struct matrix *matrix, struct error *err)
{
    const struct type_info *type = type_info(matrix->type);
    if (!type || !type->supported)
        return fail(err, ERR_UNSUPPORTED, "the CPU has no kernel for tensor type %s",
                    type ? type->name : "(undefined)");
    if (matrix->n_in < 1 || matrix->n_out < 1 || matrix->n_in % type->block_values)
        return fail(err, ERR_UNSUPPORTED, "a %s matrix cannot have %d rows of %d values", type->name,
                    matrix->n_out, matrix->n_in);
    return STATUS_OK;
}

/* Attention and sampling use the threads' workspaces, which grow with the threads and not with the step. */
static size_t attention_scratch_bytes(const struct device *device, const struct attention_shape *shape,
                                      int32_t max_rows)
{
    (void)device, (void)shape, (void)max_rows;
    return 0;
}

static size_t index_scratch_bytes(int32_t max_rows, int32_t max_blocks)
{
    (void)max_rows, (void)max_blocks;
    return 0;
}

static size_t sample_scratch_bytes(int32_t max_spans, int32_t max_outputs, int32_t n_vocab)
{
    (void)max_spans, (void)max_outputs, (void)n_vocab;
    return 0;
}

struct lap {
    uint64_t *total, *clock;
};

static enum status run_lap(struct cpu_device *device, const void *args, struct error *err)
{
    const struct lap *lap = args;
    if (CHECK_REGIONS(device, "lap", err, {"total", lap->total, lap->total ? sizeof(uint64_t) : 0},
                      {"clock", lap->clock, sizeof(uint64_t)}))
        return err->status;
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    uint64_t now = (uint64_t)time.tv_sec * 1000000000 + time.tv_nsec;
    if (lap->total)
        *lap->total += now - *lap->clock;
    *lap->clock = now;
    return STATUS_OK;
}

static void enqueue_lap(struct queue *queue, uint64_t *total, uint64_t *clock)
{
    cpu_enqueue(queue, run_lap, &(struct lap){total, clock}, sizeof(struct lap));
}

static void close_device(struct device *device)
{
    struct cpu_device *cpu = (struct cpu_device *)device;
    if (!cpu)
        return;
    thread_pool_close(cpu->pool);
    pthread_mutex_destroy(&cpu->lock);
    free(cpu);
}

static const struct device_api cpu_api = {
    .close = close_device,
    .memory = cpu_memory,
    .allocate = cpu_allocate,
    .release = cpu_release,
    .allocate_pinned = cpu_allocate_pinned,
    .release_pinned = cpu_release_pinned,
    .queue_open = cpu_queue_open,
    .queue_close = cpu_queue_close,
    .queue_wait = cpu_queue_wait,
    .upload = cpu_upload,
    .download = cpu_download,
    .copy = cpu_copy,
    .zero = cpu_zero,
    .event_open = cpu_event_open,
    .busy_event_open = cpu_event_open,
    .event_close = cpu_event_close,
    .event_record = cpu_event_record,
    .queue_await = cpu_queue_await,
    .event_wait = cpu_event_wait,
    .capture_begin = cpu_capture_begin,
    .capture_end = cpu_capture_end,
    .graph_replay = cpu_graph_replay,
    .graph_close = cpu_graph_close,
};

static const struct op_table cpu_ops = {
    .check_attention = check_attention,
    .check_delta_net = check_delta_net,
    .check_sparsity = check_sparsity,
    .check_matrix = check_matrix,
    .matmul_scratch_bytes = cpu_matmul_scratch_bytes,
    .attention_scratch_bytes = attention_scratch_bytes,
    .index_scratch_bytes = index_scratch_bytes,
    .choices_bytes = cpu_choices_bytes,
    .experts_scratch_bytes = cpu_experts_scratch_bytes,
    .sample_scratch_bytes = sample_scratch_bytes,
    .matrix_bytes = cpu_matrix_bytes,
    .repack = cpu_repack,
    .convert_page = cpu_convert_page,
    .embed = cpu_embed,
    .form_input = cpu_form_input,
    .add_input = cpu_add_input,
    .rescale = cpu_rescale,
    .matmul = cpu_matmul,
    .experts = cpu_experts,
    .fetch_ahead = cpu_fetch_ahead,
    .rope_store = cpu_rope_store,
    .index = cpu_index,
    .attention = cpu_attention,
    .delta_net = cpu_delta_net,
    .inject = cpu_inject,
    .blend = cpu_blend,
    .ngram = cpu_ngram,
    .sample = cpu_sample,
    .follow = cpu_follow,
    .join = cpu_join,
    .sum_rows = cpu_sum_rows,
    .lap = enqueue_lap,
};

const struct op_table *cpu_operations(void)
{
    return &cpu_ops;
}

enum status cpu_open(struct device **device, int n_threads, struct error *err)
{
    if (n_threads < 0)
        return fail(err, ERR_ARGUMENT, "cannot run on %d threads", n_threads);
    if (n_threads == 0) {
        cpu_set_t cores;
        n_threads = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
    }
    struct cpu_device *cpu = calloc(1, sizeof *cpu);
    if (!cpu)
        return fail(err, ERR_MEMORY, "out of memory for the CPU device");
    if (thread_pool_open(&cpu->pool, n_threads, err)) {
        free(cpu);
        return err->status;
    }
    pthread_mutex_init(&cpu->lock, NULL);
    cpu->base = (struct device){
        .api = &cpu_api, .ops = &cpu_ops, .has_no_link = true, .name = "CPU", .n_cores = n_threads};
    snprintf(cpu->base.description, sizeof cpu->base.description, "host processor, %d thread%s", n_threads,
             n_threads == 1 ? "" : "s");
    *device = &cpu->base;
    return STATUS_OK;
}
