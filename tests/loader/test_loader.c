/* The loader, with tensors of several pieces. */
#include "loader/loader.h"
#include "tests/support/edit.h"
#include "tests/support/session.h"

#include <pthread.h>
#include <unistd.h>

struct watcher {
    pthread_t caller;
    bool cancels;
    int n_calls;
    uint64_t done_bytes, total_bytes;
};

static int32_t watch(void *user, uint64_t done_bytes, uint64_t total_bytes)
{
    struct watcher *watcher = user;
    assert_true(pthread_equal(pthread_self(), watcher->caller));
    assert_in_range(done_bytes, watcher->done_bytes, total_bytes);
    watcher->n_calls++;
    watcher->done_bytes = done_bytes;
    watcher->total_bytes = total_bytes;
    return watcher->cancels;
}

/* Over 13 MB, and not a whole number of row groups. */
enum { N_IN = 1000, N_OUT = 6660, N_VALUES = N_IN * N_OUT, N_DEVICES = 2 };

/* Also as the one tensor of a file, for the caller to close. */
static const uint16_t *random_halves(struct gguf *file)
{
    uint16_t *halves = temporary(N_VALUES * sizeof *halves);
    for (uint32_t i = 0; i < N_VALUES; i++)
        halves[i] = (i * 2654435761U >> 16) & 0xbfff;
    struct edit *edit = edit_fixture("qwen2");
    edit->n_tensors = 1;
    edit->tensors[0] = (struct tensor){{"w", 1},      TYPE_F16,          2,
                                       {N_IN, N_OUT}, (uint8_t *)halves, .bytes = N_VALUES * sizeof *halves};
    const char *folder = make_folder(), *path = text_of("%s/halves.gguf", folder);
    save_edited(path, edit);
    struct error err;
    assert_int_equal(gguf_open(file, path, &err), STATUS_OK);
    unlink(path);
    rmdir(folder);
    return halves;
}

static struct upload upload_to_new_cpu(const struct gguf *file, bool as_floats)
{
    struct upload upload = {.tensor = file->tensors,
                            .matrix = {.type = TYPE_F16, .n_in = N_IN, .n_out = N_OUT},
                            .as_floats = as_floats,
                            .n_stacked = 1};
    struct error err;
    assert_int_equal(cpu_open(&upload.device, 1, &err), STATUS_OK);
    assert_int_equal(
        upload.device->api->allocate(upload.device, &upload.matrix.data, N_VALUES * sizeof(float), &err),
        STATUS_OK);
    return upload;
}

static void close_upload(const struct upload *upload)
{
    upload->device->api->release(upload->device, upload->matrix.data);
    upload->device->api->close(upload->device);
}

/* The CPU keeps a matrix as the file has it, in memory that the test can read. */
CASE(ON_HOST, every_piece_arrives_in_its_place)
{
    struct gguf file;
    const uint16_t *halves = random_halves(&file);
    float *floats = temporary(N_VALUES * sizeof *floats);
    decode_blocks(floats, TYPE_F16, halves, N_VALUES);
    for (int parallel = 0; parallel <= 1; parallel++) {
        struct upload uploads[N_DEVICES] = {upload_to_new_cpu(&file, false), upload_to_new_cpu(&file, true)};
        struct watcher watcher = {.caller = pthread_self()};
        struct error err;
        assert_int_equal(
            load_tensors(uploads, N_DEVICES, &(struct load_settings){parallel, watch, &watcher}, &err),
            STATUS_OK);
        assert_memory_equal(uploads[0].matrix.data, halves, N_VALUES * sizeof *halves);
        assert_memory_equal(uploads[1].matrix.data, floats, N_VALUES * sizeof *floats);
        assert_int_equal(watcher.total_bytes, sizeof *halves * N_VALUES * N_DEVICES);
        assert_int_equal(watcher.done_bytes, watcher.total_bytes);
        close_upload(&uploads[0]);
        close_upload(&uploads[1]);
    }
    gguf_close(&file);
}

/* Many to a piece, one to a piece, and several pieces to each. */
CASE(ON_HOST, every_matrix_of_a_stack_arrives_in_its_place)
{
    struct gguf file;
    const uint16_t *halves = random_halves(&file);
    static const struct {
        int32_t n_out, n_stacked, apart; /* in the file, in matrices */
    } stacks[] = {{33, 100, 2}, {1600, 2, 2}, {2200, 2, 1}};
    for (size_t s = 0; s < COUNT(stacks); s++) {
        size_t n_values = (size_t)N_IN * stacks[s].n_out, n_bytes = n_values * sizeof *halves;
        int32_t apart = stacks[s].apart;
        struct upload upload = upload_to_new_cpu(&file, false);
        upload.order =
            (struct row_order){apart * stacks[s].n_out, (apart - 1) * stacks[s].n_out, {stacks[s].n_out}};
        upload.matrix.n_out = stacks[s].n_out;
        upload.n_stacked = stacks[s].n_stacked;
        struct watcher watcher = {.caller = pthread_self()};
        struct error err;
        assert_int_equal(load_tensors(&upload, 1, &(struct load_settings){true, watch, &watcher}, &err),
                         STATUS_OK);
        for (int32_t i = 0; i < upload.n_stacked; i++)
            assert_memory_equal((char *)upload.matrix.data + i * stack_pitch(n_bytes),
                                halves + ((i + 1) * apart - 1) * n_values, n_bytes);
        assert_int_equal(watcher.total_bytes, upload.n_stacked * n_bytes);
        close_upload(&upload);
    }
    gguf_close(&file);
}

static void load_one(const struct upload *upload)
{
    struct error err;
    assert_int_equal(load_tensors(upload, 1, &(struct load_settings){.parallel = true}, &err), STATUS_OK);
}

static void expect_row(const struct upload *upload, size_t row, const uint16_t *halves)
{
    size_t width = upload->matrix.n_in, bytes = width * (upload->as_floats ? sizeof(float) : sizeof *halves);
    float floats[N_IN];
    decode_blocks(floats, TYPE_F16, halves, width);
    for (size_t i = 0; upload->gain != 0 && i < width; i++)
        floats[i] *= upload->gain;
    assert_memory_equal((char *)upload->matrix.data + row * bytes,
                        upload->as_floats ? (const void *)floats : halves, bytes);
}

/* Pieces end within runs, and hold the end of one kind of run with the start of the next. */
CASE(ON_HOST, picked_rows_arrive_run_by_run)
{
    static const struct row_order orders[] = {
        {N_OUT, 1000, {4321}}, {2, 1, {1}}, {2, 0, {1, 1}}, {37, 3, {11, 5, 17}}};
    struct gguf file;
    const uint16_t *halves = random_halves(&file);
    for (size_t i = 0; i < 2 * COUNT(orders); i++) {
        struct upload upload = upload_to_new_cpu(&file, i % 2);
        struct row_order order = upload.order = orders[i / 2];
        upload.matrix.n_out = N_OUT / order.period * rows_of_a_group(order);
        upload.gain = upload.as_floats ? -0.375F : 0;
        load_one(&upload);
        size_t at = 0;
        for (int32_t run = 0, first = order.first; run < MAX_RUNS; first += order.runs[run++]) {
            for (size_t row = 0; row < N_OUT; row++) {
                int32_t in_run = (int32_t)row % order.period - first;
                if (in_run >= 0 && in_run < order.runs[run])
                    expect_row(&upload, at++, halves + row * N_IN);
            }
        }
        assert_int_equal(at, upload.matrix.n_out);
        close_upload(&upload);
    }
    gguf_close(&file);
}

/* A piece ends within a group. */
CASE(ON_HOST, each_groups_run_is_transposed)
{
    enum { PERIOD = 370, FIRST = 70, RUN = 200, N_COLUMNS = N_OUT / PERIOD * N_IN };
    struct gguf file;
    const uint16_t *halves = random_halves(&file);
    struct upload upload = upload_to_new_cpu(&file, true);
    upload.order = (struct row_order){PERIOD, FIRST, {RUN}};
    upload.matrix.n_in = RUN, upload.matrix.n_out = N_COLUMNS;
    upload.transposes = true;
    load_one(&upload);
    for (size_t column = 0; column < N_COLUMNS; column++) {
        uint16_t want[RUN];
        for (size_t i = 0; i < RUN; i++)
            want[i] = halves[(column / N_IN * PERIOD + FIRST + i) * N_IN + column % N_IN];
        expect_row(&upload, column, want);
    }
    close_upload(&upload);
    gguf_close(&file);
}

CASE(ON_HOST, floats_without_a_tensor_equal_the_gain)
{
    for (int gain = 0; gain <= 3; gain += 3) {
        struct upload upload = upload_to_new_cpu(&(struct gguf){0}, true);
        upload.gain = (float)gain;
        const float *floats = memset(upload.matrix.data, 0xff, N_VALUES * sizeof(float));
        load_one(&upload);
        size_t n_equal = 0;
        for (size_t i = 0; i < N_VALUES; i++)
            n_equal += floats[i] == upload.gain;
        assert_int_equal(n_equal, N_VALUES);
        close_upload(&upload);
    }
}

CASE(ON_HOST, a_failure_on_one_device_ends_the_load)
{
    struct gguf file;
    random_halves(&file);
    struct upload owned[N_DEVICES] = {upload_to_new_cpu(&file, false), upload_to_new_cpu(&file, false)};
    struct upload uploads[N_DEVICES] = {owned[0], owned[1]};
    uploads[1].matrix.data = owned[0].matrix.data;
    struct error err;
    assert_int_equal(load_tensors(uploads, N_DEVICES, &(struct load_settings){.parallel = true}, &err),
                     ERR_DEVICE);
    expect_phrase(err.message, "not in this device's memory");
    close_upload(&owned[0]);
    close_upload(&owned[1]);
    gguf_close(&file);
}

CASE(ON_BOTH, a_cancelled_load_may_be_repeated)
{
    voltaic_model *model = open_fixture(QWEN3);
    struct watcher watcher = {.caller = pthread_self(), .cancels = true};
    voltaic_load_options load = load_options(device, (struct setup){.n_stages = 2});
    voltaic_context_options options = context_options((struct setup){0});
    load.progress = watch;
    load.user = &watcher;
    REFUSED(voltaic_model_load(model, &load, &options, &error), VOLTAIC_ERROR_CANCELLED, "cancelled");
    assert_int_equal(watcher.n_calls, 1);

    struct session session = start(model, device, (struct setup){0});
    expect_logprobs(QWEN3, device, score(&session, fixture_tokens(40), 40), reference_logprobs(QWEN3), 39);
    stop(&session);
}
