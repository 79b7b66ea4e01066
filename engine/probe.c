#include "engine/probe.h"

#include "engine/arena.h"
#include "kernels/stopwatch.h"

/* ---- The decision ---- */

/* Known cards lie at least 1.4 times away from each of these, so noise cannot change a choice:
 *                     mma / hfma2    tensor_matmul / dp4a_matmul
 *   locked CMP        0.2            not timed
 *   V100, unlocked    4              1.7, projected
 *   H100              0.13           5 */
static const double FAST_MMA = 1.5, WORTHWHILE_BLAS = 1.2, FAR_FASTER_BLAS = 3;

/* Where the time saved on the rows passes that of expanding the weights. */
enum { ROWS_IF_WORTHWHILE = 192, ROWS_IF_FAR_FASTER = 96 };

static bool has_fast_mma(const struct card_figures *figures)
{
    return figures->mma > FAST_MMA * figures->hfma2;
}

bool may_gain_from_blas(const struct card_figures *figures)
{
    /* Later chips emulate Volta's instruction, so its rate says nothing of their tensor cores. */
    return figures->compute_capability >= 75 || has_fast_mma(figures);
}

struct route choose_route(const struct card_figures *figures)
{
    struct route route = {.tensor_attention = has_fast_mma(figures)};
    if (figures->tensor_matmul > FAR_FASTER_BLAS * figures->dp4a_matmul)
        route.tensor_rows = ROWS_IF_FAR_FASTER;
    else if (figures->tensor_matmul > WORTHWHILE_BLAS * figures->dp4a_matmul)
        route.tensor_rows = ROWS_IF_WORTHWHILE;
    return route;
}

/* ---- The timings ---- */

enum { RUNS = 5, ROWS = 2048, WIDTH = 4096, EXERCISE_SIZE = 512 << 20 };

/* Another program or a rising clock can only slow a run, so the best one counts. */
static enum status best_rate(struct queue *queue, enqueue_fn *enqueue, const void *context,
                             const double *work, double *rate, struct error *err)
{
    double seconds[RUNS];
    if (time_replays(queue, enqueue, context, seconds, RUNS, err))
        return err->status;
    *rate = *work / seconds[0];
    return STATUS_OK;
}

struct exercise {
    enum unit unit;
    void *memory;
    size_t bytes;
    double *work;
};

static void enqueue_exercise(struct queue *queue, const void *context)
{
    const struct exercise *e = context;
    *e->work = queue->device->ops->card->exercise(queue, e->unit, e->memory, e->bytes);
}

enum status measure_unit(struct queue *queue, enum unit unit, void *memory, size_t bytes, double *rate,
                         struct error *err)
{
    double work = 0;
    return best_rate(queue, enqueue_exercise, &(struct exercise){unit, memory, bytes, &work}, &work, rate,
                     err);
}

static void enqueue_matmul(struct queue *queue, const void *op)
{
    queue->device->ops->matmul(queue, op);
}

struct trial {
    struct matmul_op op;
    int32_t *n_rows;
    void *blas_memory;
    size_t blas_bytes;
};

static void lay_out_trial(struct arena *arena, struct trial *trial, const struct op_table *ops)
{
    struct matrix weight = {.type = TYPE_Q4_K, .n_in = WIDTH, .n_out = WIDTH};
    size_t row_bytes = WIDTH * sizeof(float);
    weight.data = arena_take(arena, ops->matrix_bytes(&weight));
    trial->n_rows = arena_take(arena, sizeof *trial->n_rows);
    trial->op.input = (struct input){arena_take(arena, ROWS * row_bytes), .width = WIDTH, .max_rows = ROWS,
                                     .n_rows = trial->n_rows};
    trial->op.products[0] = (struct product){arena_take(arena, ROWS * row_bytes), .weight = weight};
    trial->op.n_products = 1;
    trial->op.scratch = arena_take(arena, ops->matmul_scratch_bytes(ROWS, WIDTH));
    trial->blas_bytes = ops->card->blas_memory_bytes((size_t)WIDTH * WIDTH);
    trial->blas_memory = arena_take(arena, trial->blas_bytes);
}

static enum status time_matmuls(struct queue *queue, const struct trial *trial, struct probe *probe,
                                struct error *err)
{
    struct device *card = queue->device;
    const struct card_ops *ops = card->ops->card;
    struct matmul_op on_blas = trial->op;
    if (ops->blas_open(card, &on_blas.blas, trial->blas_memory, trial->blas_bytes, &probe->no_blas))
        return STATUS_OK;
    card->api->upload(queue, trial->n_rows, &(int32_t){ROWS}, sizeof(int32_t));
    enqueue_matmul(queue, &on_blas); /* cuBLAS loads its kernels at their first use */
    if (card->api->queue_wait(queue,
                              &probe->no_blas)) { /* a card that is itself at fault fails again later */
        ops->blas_close(card, on_blas.blas);
        return STATUS_OK;
    }

    const double work = 2.0 * ROWS * WIDTH * WIDTH, start = host_seconds();
    enum status status =
        best_rate(queue, enqueue_matmul, &trial->op, &work, &probe->figures.dp4a_matmul, err);
    if (!status)
        status = best_rate(queue, enqueue_matmul, &on_blas, &work, &probe->figures.tensor_matmul, err);
    probe->seconds += host_seconds() - start;
    ops->blas_close(card, on_blas.blas);
    return status;
}

static enum status run_probe(struct queue *queue, const struct trial *trial, bool force_blas,
                             struct probe *probe, struct error *err)
{
    struct card_figures *figures = &probe->figures;
    double start = host_seconds();
    if (measure_unit(queue, UNIT_HFMA2, trial->op.scratch, EXERCISE_SIZE, &figures->hfma2, err) ||
        measure_unit(queue, UNIT_MMA, trial->op.scratch, EXERCISE_SIZE, &figures->mma, err))
        return err->status;
    probe->seconds = host_seconds() - start;
    return force_blas || may_gain_from_blas(figures) ? time_matmuls(queue, trial, probe, err) : STATUS_OK;
}

enum status probe_card(struct device *card, bool force_blas, struct probe *probe, struct error *err)
{
    const struct device_api *api = card->api;
    *probe = (struct probe){.figures.compute_capability = card->compute_capability};
    struct trial trial = {0};
    struct arena arena = {0};
    lay_out_trial(&arena, &trial, card->ops);
    void *memory;
    if (api->allocate(card, &memory, arena.used, err))
        return err->status;
    arena = (struct arena){.base = memory};
    lay_out_trial(&arena, &trial, card->ops);

    struct queue *queue;
    enum status status = api->queue_open(card, &queue, err);
    if (!status) {
        api->zero(queue, memory, arena.used);
        status = run_probe(queue, &trial, force_blas, probe, err);
        api->queue_close(queue);
    }
    api->release(card, memory);
    return status;
}
