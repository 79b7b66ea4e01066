/* What the parts of the CPU back end share. It is asynchronous and strict in the ways that a card is, so that
 * a mistake above the seam fails on a machine without one. */
#pragma once

#include "kernels/cpu/thread_pool.h"
#include "kernels/ops.h"

#include <pthread.h>

struct cpu_device {
    struct device base;
    struct thread_pool *pool;
    pthread_mutex_t lock; /* of `allocations` */
    struct allocation *allocations;
};

static inline size_t min_size(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* memory.c */
enum status cpu_memory(struct device *device, size_t *free_bytes, size_t *total_bytes, struct error *err);
enum status cpu_allocate(struct device *device, void **memory, size_t bytes, struct error *err);
void cpu_release(struct device *device, void *memory);
enum status cpu_allocate_pinned(struct device *device, void **memory, size_t bytes, struct error *err);
void cpu_release_pinned(struct device *device, void *memory);
void cpu_upload(struct queue *queue, void *to, const void *host, size_t bytes);
void cpu_download(struct queue *queue, void *host, const void *from, size_t bytes);
void cpu_copy(struct queue *queue, void *to, const void *from, size_t bytes);
void cpu_zero(struct queue *queue, void *memory, size_t bytes);

/* Memory that a command is about to use. */
struct region {
    const char *name;
    const void *start;
    size_t bytes; /* 0: unused */
};

/* Fails unless each region, up to the first without a name, lies within one allocation of the device. */
enum status cpu_check_regions(struct cpu_device *device, const char *command, const struct region *regions,
                              struct error *err);
#define CHECK_REGIONS(device, command, err, ...)                                                             \
    cpu_check_regions(device, command, (const struct region[]){__VA_ARGS__, {0}}, err)

/* checks.c: the descriptor is the device's and within its shape; each page of each span is in its memory. */
enum status cpu_check_step(struct cpu_device *device, const char *command, const struct step *step,
                           struct error *err);
enum status cpu_check_pages(struct cpu_device *device, const char *command, const struct step *step,
                            struct page_table pages, struct region first_page, struct error *err);
enum status cpu_check_log(struct cpu_device *device, const char *command, const struct step_span *span,
                          int32_t max_logged, struct region first_slot, struct error *err);
enum status cpu_check_cache(struct cpu_device *device, const char *command, const struct step *step,
                            const struct attention_shape *shape, const struct kv_cache *cache,
                            struct error *err);

/* A position's index among the tokens of all pages. */
static inline size_t paged_index(struct page_table pages, int32_t slot, size_t position)
{
    size_t page = pages.entries[(size_t)slot * pages.pages_per_slot + position / PAGE_TOKENS];
    return page * PAGE_TOKENS + position % PAGE_TOKENS;
}

/* Where a head of the token at `index` is in the cache, whose pages are [KV head][token][key_size]. */
static inline size_t kv_offset(const struct attention_shape *shape, enum tensor_type type, size_t index,
                               size_t head)
{
    size_t run = index / PAGE_TOKENS * shape->n_kv_heads + head;
    return (run * PAGE_TOKENS + index % PAGE_TOKENS) * type_bytes(type, key_size(shape));
}

/* Values from one query head to the next. */
static inline size_t query_pitch(const struct attention_shape *shape)
{
    return (size_t)shape->head_size * (shape->gated ? 2 : 1);
}

/* queue.c */
typedef enum status command_function(struct cpu_device *device, const void *args, struct error *err);

/* Has the queue's worker call `run` with a copy of the arguments, or stores both in the open capture. */
void cpu_enqueue(struct queue *queue, command_function *run, const void *args, size_t args_bytes);
/* For what a graph cannot hold: fails the queue and returns true if it is capturing. */
bool cpu_refuse_capture(struct queue *queue, const char *what);

enum status cpu_queue_open(struct device *device, struct queue **queue, struct error *err);
void cpu_queue_close(struct queue *queue);
enum status cpu_queue_wait(struct queue *queue, struct error *err);
enum status cpu_event_open(struct device *device, struct event **event, struct error *err);
void cpu_event_close(struct device *device, struct event *event);
void cpu_event_record(struct queue *queue, struct event *event);
void cpu_queue_await(struct queue *queue, struct event *event);
enum status cpu_event_wait(struct device *device, struct event *event, struct error *err);
void cpu_capture_begin(struct queue *queue);
enum status cpu_capture_end(struct queue *queue, struct graph **graph, struct error *err);
void cpu_graph_replay(struct queue *queue, struct graph *graph);
void cpu_graph_close(struct device *device, struct graph *graph);

/* For commands that are running. */
enum status cpu_form_rows(struct cpu_device *device, float *out, const struct input *input,
                          struct error *err);
/* The weight is that expert's already, but not the product's other stacks. `reduced` is for its adapters. */
enum status cpu_multiply(struct cpu_device *device, struct product product, int32_t expert,
                         const float *input, size_t n_rows, float *reduced, struct error *err);
enum status cpu_admit_experts(struct cpu_device *device, const struct experts_op *op, const bool *is_needed,
                              struct error *err);
enum status cpu_guess_expert(struct cpu_device *device, const struct experts_op *op, struct error *err);
/* The first of the greatest that are not taken yet, where a NaN is greater than any number. */
int32_t cpu_take_best(bool *is_taken, const float *merits, int32_t count);
/* Normalises a head, unless `norm` is NULL, and rotates it. The workspace has room for 2 · n_pairs. */
void cpu_rotate_at(float *head, const float *norm, int32_t position, const struct rope_store_op *op,
                   float *workspace);
/* An expert is in its stacks, or in its frame once it has been admitted. */
struct expert {
    struct matrix gate, up, down;
} cpu_find_expert(const struct experts_op *op, int32_t index);

/* The operations. */
size_t cpu_matrix_bytes(const struct matrix *matrix);
size_t cpu_matmul_scratch_bytes(int32_t max_rows, int32_t width);
size_t cpu_choices_bytes(const struct experts_shape *shape, int32_t max_rows);
size_t cpu_experts_scratch_bytes(const struct experts_shape *shape, int32_t max_rows);
void cpu_repack(struct queue *queue, const struct matrix *matrix, const void *file_rows, int32_t first_row,
                int32_t n_rows);
void cpu_embed(struct queue *queue, const struct embed_op *op);
void cpu_form_input(struct queue *queue, float *out, const struct input *input);
void cpu_add_input(struct queue *queue, float *out, const struct input *input, const float *scale);
void cpu_rescale(struct queue *queue, const struct rescale_op *op);
void cpu_matmul(struct queue *queue, const struct matmul_op *op);
void cpu_experts(struct queue *queue, const struct experts_op *op);
void cpu_fetch_ahead(struct queue *queue, const struct experts_op *op);
void cpu_rope_store(struct queue *queue, const struct rope_store_op *op);
void cpu_index(struct queue *queue, const struct index_op *op);
void cpu_inject(struct queue *queue, const struct inject_op *op);
void cpu_blend(struct queue *queue, const struct blend_op *op);
void cpu_ngram(struct queue *queue, const struct ngram_op *op);
void cpu_attention(struct queue *queue, const struct attention_op *op);
void cpu_delta_net(struct queue *queue, const struct delta_net_op *op);
void cpu_sample(struct queue *queue, const struct sample_op *op);
void cpu_follow(struct queue *queue, const struct follow_op *op);
void cpu_join(struct queue *queue, const struct join_op *op);
void cpu_sum_rows(struct queue *queue, const struct sum_rows_op *op);
void cpu_convert_page(const struct page_conversion *conversion);
