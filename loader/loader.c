/* Tensors are cut into pieces of whole row groups, or of several small matrices. A worker reads a piece into
 * one of its pinned buffers while the piece in its other buffer crosses the link. */
#include "loader/loader.h"

#include <pthread.h>
#include <stdlib.h>
#include <time.h>

enum {
    PIECE_BYTES = 4 << 20, /* 20 ms on a CMP's link, which bounds the wait after a cancellation */
    WORKER_BUFFERS = 2,
    WORKERS_PER_DEVICE = 4, /* enough reads at once for an SSD; unmeasured */
    PROGRESS_NANOSECONDS = 100000000,
};

struct load {
    const struct load_settings *settings;
    uint64_t total_bytes;
    pthread_mutex_t lock; /* of what follows, and of each feed's cursor */
    pthread_cond_t worker_ended;
    uint64_t done_bytes;
    int n_working;
    struct error failure; /* the first; it stops every worker */
};

/* One device's uploads, which its workers take piece by piece. */
struct feed {
    struct load *load;
    struct device *device;
    size_t buffer_bytes;
    const struct upload *next, *end;
    int32_t next_matrix, next_row;
    pthread_t threads[WORKERS_PER_DEVICE];
    int n_threads;
};

/* The same rows of each of some matrices, which lie a stack_pitch apart while they are staged. */
struct piece {
    const struct upload *upload;
    int32_t first_matrix, n_matrices;
    int32_t first_row, n_rows;
};

struct worker {
    struct queue *queue;
    void *staging; /* on the device; the queue's order keeps pieces from meeting there */
    struct buffer {
        void *pinned;
        struct event *emptied;
        size_t file_bytes; /* of the piece that it holds */
    } buffers[WORKER_BUFFERS];
};

static size_t file_row_bytes(const struct upload *upload)
{
    return type_bytes(upload->matrix.type, upload->matrix.n_in);
}

static size_t staged_row_bytes(const struct upload *upload)
{
    return upload->as_floats ? upload->matrix.n_in * sizeof(float) : file_row_bytes(upload);
}

static size_t staged_pitch(struct piece piece)
{
    return stack_pitch(piece.n_rows * staged_row_bytes(piece.upload));
}

static size_t staged_bytes(struct piece piece)
{
    return (piece.n_matrices - 1) * staged_pitch(piece) + piece.n_rows * staged_row_bytes(piece.upload);
}

/* How many of those that are left go into a piece: at least one. */
static int32_t count_fitting(size_t bytes_of_one, int32_t n_left)
{
    int32_t most = bytes_of_one < PIECE_BYTES ? (int32_t)(PIECE_BYTES / bytes_of_one) : 1;
    return n_left < most ? n_left : most;
}

static struct piece piece_at(const struct upload *upload, int32_t first_matrix, int32_t first_row)
{
    int32_t n_left = upload->matrix.n_out - first_row;
    int32_t most_rows = MATRIX_ROW_GROUP * count_fitting(MATRIX_ROW_GROUP * staged_row_bytes(upload), n_left);
    struct piece piece = {upload, first_matrix, 1, first_row, n_left < most_rows ? n_left : most_rows};
    if (piece.n_rows == upload->matrix.n_out)
        piece.n_matrices = count_fitting(staged_pitch(piece), upload->n_stacked - first_matrix);
    return piece;
}

static void note_failure(struct load *load, const struct error *err)
{
    pthread_mutex_lock(&load->lock);
    if (!load->failure.status)
        load->failure = *err;
    pthread_mutex_unlock(&load->lock);
}

/* Also counts the bytes that the worker has seen arrive. False when there is nothing more to do. */
static bool take_piece(struct feed *feed, struct piece *piece, size_t arrived_bytes)
{
    struct load *load = feed->load;
    pthread_mutex_lock(&load->lock);
    load->done_bytes += arrived_bytes;
    bool found = !load->failure.status && feed->next < feed->end;
    if (found) {
        *piece = piece_at(feed->next, feed->next_matrix, feed->next_row);
        feed->next_row = (piece->first_row + piece->n_rows) % piece->upload->matrix.n_out;
        if (!feed->next_row)
            feed->next_matrix = (piece->first_matrix + piece->n_matrices) % piece->upload->n_stacked;
        feed->next += !feed->next_row && !feed->next_matrix;
    }
    pthread_mutex_unlock(&load->lock);
    return found;
}

static void repack_piece(const struct worker *worker, struct piece piece)
{
    const struct op_table *ops = worker->queue->device->ops;
    struct matrix matrix = piece.upload->matrix;
    size_t pitch = stack_pitch(ops->matrix_bytes(&matrix));
    for (int32_t i = 0; i < piece.n_matrices; i++) {
        matrix.data = (char *)piece.upload->matrix.data + (piece.first_matrix + i) * pitch;
        ops->repack(worker->queue, &matrix, (char *)worker->staging + i * staged_pitch(piece),
                    piece.first_row, piece.n_rows);
    }
}

/* Reads some of the picked rows, as the file has them. */
static enum status read_rows(char *rows, const struct upload *upload, size_t row_bytes, int64_t first,
                             int64_t count, struct error *err)
{
    struct row_order order = upload->order;
    if (!order.period)
        return gguf_read(rows, upload->tensor, first * row_bytes, count * row_bytes, err);
    int64_t n_groups = (int64_t)(upload->tensor->bytes / row_bytes) / order.period;
    for (const int32_t *run = order.runs; count; first -= n_groups * *run, order.first += *run++) {
        while (count && first < n_groups * *run) {
            int64_t n_left = *run - first % *run, n_rows = count < n_left ? count : n_left;
            int64_t source = first / *run * order.period + order.first + first % *run;
            if (gguf_read(rows, upload->tensor, source * row_bytes, n_rows * row_bytes, err))
                return err->status;
            rows += n_rows * row_bytes, first += n_rows, count -= n_rows;
        }
    }
    return STATUS_OK;
}

static enum status read_floats(float *values, const struct upload *upload, size_t width, int64_t first,
                               int64_t count, struct error *err)
{
    size_t row_bytes = type_bytes(upload->matrix.type, width);
    char *rows = malloc(count * row_bytes);
    enum status status = rows ? read_rows(rows, upload, row_bytes, first, count, err)
                              : fail(err, ERR_MEMORY, "out of memory for the load");
    if (!status)
        decode_blocks(values, upload->matrix.type, rows, count * width);
    free(rows);
    return status;
}

static enum status read_transposed(float *values, struct piece piece, struct error *err)
{
    int64_t width = piece.upload->tensor->shape[0], run = piece.upload->matrix.n_in;
    float *group = malloc(run * width * sizeof *group);
    enum status status = group ? STATUS_OK : fail(err, ERR_MEMORY, "out of memory for the load");
    for (int64_t row = piece.first_row; row < piece.first_row + piece.n_rows && !status; row++) {
        if (row == piece.first_row || row % width == 0)
            status = read_floats(group, piece.upload, width, row / width * run, run, err);
        for (int64_t i = 0; i < run && !status; i++)
            *values++ = group[i * width + row % width];
    }
    free(group);
    return status;
}

static enum status read_piece(char *pinned, struct piece piece, struct error *err)
{
    const struct upload *upload = piece.upload;
    enum status status = STATUS_OK;
    for (int64_t i = 0; !upload->as_floats && i < piece.n_matrices && !status; i++)
        status =
            read_rows(pinned + i * staged_pitch(piece), upload, file_row_bytes(upload),
                      (piece.first_matrix + i) * upload->matrix.n_out + piece.first_row, piece.n_rows, err);
    float *values = (float *)pinned;
    if (upload->as_floats && upload->tensor)
        status = upload->transposes
                     ? read_transposed(values, piece, err)
                     : read_floats(values, upload, upload->matrix.n_in, piece.first_row, piece.n_rows, err);
    for (size_t i = 0;
         (upload->gain != 0 || !upload->tensor) && i < (size_t)piece.n_rows * upload->matrix.n_in && !status;
         i++)
        values[i] = upload->tensor ? values[i] * upload->gain : upload->gain;
    return status;
}

static void send_piece(const struct worker *worker, struct buffer *buffer, struct piece piece)
{
    const struct device_api *api = worker->queue->device->api;
    const struct matrix *matrix = &piece.upload->matrix;
    if (piece.upload->as_floats) {
        float *to = (float *)matrix->data + (size_t)piece.first_row * matrix->n_in;
        api->upload(worker->queue, to, buffer->pinned, staged_bytes(piece));
    } else {
        api->upload(worker->queue, worker->staging, buffer->pinned, staged_bytes(piece));
        repack_piece(worker, piece);
    }
    api->event_record(worker->queue, buffer->emptied);
    buffer->file_bytes = file_row_bytes(piece.upload) * piece.n_rows * piece.n_matrices;
}

static enum status send_pieces(struct worker *worker, struct feed *feed, struct error *err)
{
    struct device *device = feed->device;
    const struct device_api *api = device->api;
    if (api->queue_open(device, &worker->queue, err) ||
        api->allocate(device, &worker->staging, feed->buffer_bytes, err))
        return err->status;
    for (struct buffer *buffer = worker->buffers; buffer < worker->buffers + WORKER_BUFFERS; buffer++)
        if (api->allocate_pinned(device, &buffer->pinned, feed->buffer_bytes, err) ||
            api->event_open(device, &buffer->emptied, err))
            return err->status;

    for (size_t n_sent = 0;; n_sent++) {
        struct buffer *buffer = &worker->buffers[n_sent % WORKER_BUFFERS];
        struct piece piece;
        if (api->event_wait(device, buffer->emptied, err))
            return err->status;
        if (!take_piece(feed, &piece, buffer->file_bytes))
            return api->queue_wait(worker->queue, err);
        if (read_piece(buffer->pinned, piece, err))
            return err->status;
        send_piece(worker, buffer, piece);
    }
}

static void *work(void *argument)
{
    struct feed *feed = argument;
    struct device *device = feed->device;
    struct worker worker = {0};
    struct error err;
    if (send_pieces(&worker, feed, &err))
        note_failure(feed->load, &err);

    if (worker.queue)
        device->api->queue_close(worker.queue);
    device->api->release(device, worker.staging);
    for (int i = 0; i < WORKER_BUFFERS; i++) {
        device->api->release_pinned(device, worker.buffers[i].pinned);
        device->api->event_close(device, worker.buffers[i].emptied);
    }
    pthread_mutex_lock(&feed->load->lock);
    feed->load->n_working--;
    pthread_cond_signal(&feed->load->worker_ended);
    pthread_mutex_unlock(&feed->load->lock);
    return NULL;
}

static void start_workers(struct feed *feed, int n_workers)
{
    struct load *load = feed->load;
    pthread_mutex_lock(&load->lock);
    while (feed->n_threads < n_workers && !load->failure.status) {
        if (pthread_create(&feed->threads[feed->n_threads], NULL, work, feed)) {
            error_set(&load->failure, ERR_MEMORY, "cannot start a thread for the load");
        } else {
            feed->n_threads++;
            load->n_working++;
        }
    }
    pthread_mutex_unlock(&load->lock);
}

static void report_progress(struct load *load, uint64_t done_bytes)
{
    const struct load_settings *settings = load->settings;
    if (settings->progress && settings->progress(settings->user, done_bytes, load->total_bytes))
        note_failure(load, &(struct error){ERR_CANCELLED, "the load was cancelled"});
}

static void watch_workers(struct load *load)
{
    for (;;) {
        struct timespec until;
        clock_gettime(CLOCK_MONOTONIC, &until);
        until.tv_nsec += PROGRESS_NANOSECONDS;
        until.tv_sec += until.tv_nsec / 1000000000;
        until.tv_nsec %= 1000000000;

        pthread_mutex_lock(&load->lock);
        while (load->n_working && !pthread_cond_timedwait(&load->worker_ended, &load->lock, &until))
            continue;
        bool ended = !load->n_working, failed = load->failure.status;
        uint64_t done_bytes = load->done_bytes;
        pthread_mutex_unlock(&load->lock);
        if (ended)
            return;
        if (!failed)
            report_progress(load, done_bytes);
    }
}

/* Returns the number of feeds. */
static size_t make_feeds(struct feed *feeds, struct load *load, const struct upload *uploads,
                         size_t n_uploads)
{
    size_t n_feeds = 0;
    for (const struct upload *upload = uploads; upload < uploads + n_uploads; upload++) {
        if (!n_feeds || feeds[n_feeds - 1].device != upload->device)
            feeds[n_feeds++] = (struct feed){.load = load, .device = upload->device, .next = upload};
        struct feed *feed = &feeds[n_feeds - 1];
        size_t piece_bytes = staged_bytes(piece_at(upload, 0, 0));
        feed->buffer_bytes = piece_bytes > feed->buffer_bytes ? piece_bytes : feed->buffer_bytes;
        feed->end = upload + 1;
    }
    return n_feeds;
}

uint64_t count_file_bytes(const struct upload *uploads, size_t n_uploads)
{
    uint64_t bytes = 0;
    for (const struct upload *upload = uploads; upload < uploads + n_uploads; upload++)
        bytes += file_row_bytes(upload) * upload->matrix.n_out * upload->n_stacked;
    return bytes;
}

enum status load_tensors(const struct upload *uploads, size_t n_uploads, const struct load_settings *settings,
                         struct error *err)
{
    struct feed *feeds = calloc(n_uploads + 1, sizeof *feeds);
    if (!feeds)
        return fail(err, ERR_MEMORY, "out of memory for the load");
    struct load load = {.settings = settings, .total_bytes = count_file_bytes(uploads, n_uploads)};
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&load.worker_ended, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&load.lock, NULL);

    size_t n_feeds = make_feeds(feeds, &load, uploads, n_uploads);
    report_progress(&load, 0);
    for (size_t i = 0; i < n_feeds; i++) {
        start_workers(&feeds[i], settings->parallel ? WORKERS_PER_DEVICE : 1);
        if (!settings->parallel || i == n_feeds - 1)
            watch_workers(&load);
    }
    for (size_t i = 0; i < n_feeds; i++)
        for (int t = 0; t < feeds[i].n_threads; t++)
            pthread_join(feeds[i].threads[t], NULL);
    if (!load.failure.status)
        report_progress(&load, load.total_bytes);

    pthread_mutex_destroy(&load.lock);
    pthread_cond_destroy(&load.worker_ended);
    free(feeds);
    if (load.failure.status)
        *err = load.failure;
    return load.failure.status;
}
