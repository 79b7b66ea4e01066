/* The device, the choice of cases, and their data. */
#include "tools/bench/kernels/bench.h"

#include "kernels/noise.h"
#include "kernels/random_block.h"

#include <assert.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROTATION_BYTES = 256 << 20, MAX_COPIES = 256 }; /* five times an H100's L2 */
enum { RANDOM_FLOATS = 1 << 18 };

void require_ok(enum status status, const struct error *err)
{
    if (!status)
        return;
    fprintf(stderr, "bench_kernels: %s\n", err->message);
    exit(1);
}

static void *host_zeros(size_t bytes)
{
    struct error err;
    void *memory = calloc(1, bytes);
    if (!memory)
        require_ok(fail(&err, ERR_MEMORY, "out of host memory for %zu bytes", bytes), &err);
    return memory;
}

static void finish_queue(struct bench *bench)
{
    struct error err;
    require_ok(bench->device->api->queue_wait(bench->queue, &err), &err);
}

static void free_buffers(struct bench *bench)
{
    finish_queue(bench);
    while (bench->n_buffers)
        bench->device->api->release(bench->device, bench->buffers[--bench->n_buffers]);
}

void open_bench(struct bench *bench, bool on_cpu, const char *filter)
{
    struct error err;
    *bench = (struct bench){.filter = filter};
    require_ok(on_cpu ? cpu_open(&bench->device, 0, &err) : cuda_open(&bench->device, 0, &err), &err);
    require_ok(bench->device->api->queue_open(bench->device, &bench->queue, &err), &err);
}

void close_bench(struct bench *bench)
{
    free_buffers(bench);
    bench->device->api->queue_close(bench->queue);
    bench->device->api->close(bench->device);
}

bool begin_case(struct bench *bench, const char *name, ...)
{
    va_list values;
    va_start(values, name);
    vsnprintf(bench->name, sizeof bench->name, name, values);
    va_end(values);
    char pattern[1024];
    snprintf(pattern, sizeof pattern, "*@(%s)*", bench->filter);
    if (fnmatch(pattern, bench->name, FNM_EXTMATCH))
        return false;
    free_buffers(bench);
    bench->n_cases++;
    return true;
}

void *device_zeros(struct bench *bench, size_t bytes)
{
    struct error err;
    assert(bench->n_buffers < COUNT(bench->buffers));
    void **memory = &bench->buffers[bench->n_buffers++];
    require_ok(bench->device->api->allocate(bench->device, memory, bytes + 1, &err), &err);
    bench->device->api->zero(bench->queue, *memory, bytes);
    return *memory;
}

void *device_copy_of(struct bench *bench, const void *host, size_t bytes)
{
    void *memory = device_zeros(bench, bytes);
    bench->device->api->upload(bench->queue, memory, host, bytes);
    finish_queue(bench);
    return memory;
}

/* Repeats a pattern, since the host would take longer to make it all than the card takes to use it. */
static void *device_repeats(struct bench *bench, size_t bytes, void *pattern, size_t pattern_bytes)
{
    char *memory = device_zeros(bench, bytes);
    size_t done = bytes < pattern_bytes ? bytes : pattern_bytes;
    bench->device->api->upload(bench->queue, memory, pattern, done);
    for (; done < bytes; done *= 2)
        bench->device->api->copy(bench->queue, memory + done, memory,
                                 done < bytes - done ? done : bytes - done);
    finish_queue(bench);
    free(pattern);
    return memory;
}

float *device_normals(struct bench *bench, size_t count, float deviation)
{
    /* An odd period, so that rows do not repeat. */
    size_t period = count < RANDOM_FLOATS ? count : RANDOM_FLOATS - 1;
    float *pattern = host_zeros(period * sizeof(float));
    for (size_t i = 0; i < period; i++) {
        uint64_t bits = noise_mix(i + ((uint64_t)bench->n_buffers << 32));
        int sum = (int)((bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48));
        pattern[i] = (float)(sum - 2 * 0xffff) * (1.732F / 0x10000) * deviation;
    }
    return device_repeats(bench, count * sizeof(float), pattern, period * sizeof(float));
}

void *device_random_blocks(struct bench *bench, enum tensor_type type, size_t bytes)
{
    /* Every bit of the codes varies, since a codebook's bank conflicts follow them. */
    enum { N_BLOCKS = 8191 };
    size_t block_bytes = type_info(type)->block_bytes, period = N_BLOCKS * block_bytes;
    uint8_t *pattern = host_zeros(period);
    for (size_t i = 0; i < period; i++)
        pattern[i] = (uint8_t)noise_mix(i);
    for (size_t at = 0; at < period; at += block_bytes)
        set_block_size(pattern + at, type, ((float)(noise_mix(period + at) % 256) - 127.5F) / 2048);
    return device_repeats(bench, bytes, pattern, period);
}

struct step device_step(struct bench *bench, int32_t n_spans, int32_t n_rows, int32_t position,
                        struct sampling sampling)
{
    struct step_shape shape = {n_spans * n_rows, n_spans, n_spans, .has_decodes = n_rows == 1,
                               .has_chunks = n_rows > 1};
    struct step host = step_at(host_zeros(step_bytes(shape)), shape);
    *host.counts = (struct step_counts){shape.max_rows, n_spans, n_spans, n_rows == 1 ? n_spans : 0};
    for (int32_t slot = 0; slot < n_spans; slot++) {
        host.spans[slot] = (struct step_span){slot * n_rows, n_rows, position, slot, .sampling = sampling};
        host.outputs[slot] = (struct step_output){(slot + 1) * n_rows - 1, slot, TARGET_SAMPLE};
        for (int32_t i = 0; i < n_rows; i++)
            host.rows[slot * n_rows + i] = (struct step_row){i, position + i, slot};
    }
    struct step step = step_at(device_copy_of(bench, host.counts, step_bytes(shape)), shape);
    free(host.counts);
    return step;
}

struct page_table device_pages(struct bench *bench, int32_t n_slots, int32_t pages_per_slot)
{
    size_t bytes = sizeof(int32_t) * n_slots * pages_per_slot;
    int32_t *entries = host_zeros(bytes);
    for (int32_t page = 0; page < n_slots * pages_per_slot; page++)
        entries[page] = page;
    struct page_table pages = {device_copy_of(bench, entries, bytes), pages_per_slot};
    free(entries);
    return pages;
}

struct copies device_copies(struct bench *bench, size_t bytes_each)
{
    return copies_read_in_part(bench, bytes_each, bytes_each);
}

struct copies copies_read_in_part(struct bench *bench, size_t bytes_each, size_t bytes_read)
{
    struct copies copies = {.pitch = (bytes_each + 255) / 256 * 256};
    size_t count = bench->device->is_card ? (ROTATION_BYTES + bytes_read - 1) / bytes_read : 1;
    copies.count = count < MAX_COPIES ? (int)count : MAX_COPIES;
    copies.memory = device_zeros(bench, copies.count * copies.pitch);
    return copies;
}
