#include "tests/ops/memory.h"

#include "tests/ops/harness.h"

#include <stdlib.h>
#include <string.h>

enum { GUARD_BYTES = 1024 };

struct buffer {
    struct buffer *next;
    char *on_device;
    void *pinned;
    const char *guarded_name;
    size_t bytes;
    max_align_t on_host[];
};

static struct buffer *buffers;

static struct buffer *new_buffer(size_t host_bytes)
{
    struct buffer *buffer = calloc(1, sizeof *buffer + host_bytes);
    if (!buffer)
        abandon_case("out of host memory for %zu bytes", host_bytes);
    buffer->next = buffers;
    buffers = buffer;
    return buffer;
}

void *host_zeros(size_t bytes)
{
    return new_buffer(bytes)->on_host;
}

void *pinned_memory(size_t bytes)
{
    struct buffer *buffer = new_buffer(0);
    struct error err;
    require_ok(tested.api->allocate_pinned(tested.device, &buffer->pinned, bytes, &err), &err);
    return buffer->pinned;
}

static void *allocate(size_t bytes)
{
    struct error err;
    void *memory;
    require_ok(tested.api->allocate(tested.device, &memory, bytes, &err), &err);
    EXPECT((uintptr_t)memory % 256 == 0, "an allocation at %p is not aligned", memory);
    return memory;
}

void *device_input(const void *host, size_t bytes)
{
    struct buffer *buffer = new_buffer(0);
    buffer->on_device = allocate(bytes);
    write_device(buffer->on_device, host, bytes);
    return buffer->on_device;
}

void *device_output(const char *name, size_t bytes)
{
    struct buffer *buffer = new_buffer(0);
    buffer->on_device = allocate(bytes + 2 * GUARD_BYTES);
    buffer->guarded_name = name;
    buffer->bytes = bytes;
    poison_device(buffer->on_device, bytes + 2 * GUARD_BYTES);
    return buffer->on_device + GUARD_BYTES;
}

float *padded_input(const float *rows, size_t n_rows, size_t max_rows, size_t width)
{
    float *input = device_output("an input", max_rows * width * sizeof(float));
    write_device(input, rows, n_rows * width * sizeof(float));
    return input;
}

const float *device_floats(const float *values, size_t count)
{
    return device_input(values, count * sizeof *values);
}

void *device_zeros(const char *name, size_t bytes)
{
    void *memory = device_output(name, bytes);
    tested.api->zero(tested.queue, memory, bytes);
    return memory;
}

void *make_poison(void)
{
    void *poison = allocate(POISON_BYTES);
    write_device(poison, memset(host_zeros(POISON_BYTES), POISON, POISON_BYTES), POISON_BYTES);
    return poison;
}

void poison_device(void *memory, size_t bytes)
{
    for (size_t done = 0; done < bytes; done += POISON_BYTES)
        tested.api->copy(tested.queue, (char *)memory + done, tested.poison,
                         bytes - done < POISON_BYTES ? bytes - done : POISON_BYTES);
}

void write_device(void *to, const void *host, size_t bytes)
{
    tested.api->upload(tested.queue, to, host, bytes);
    finish_queue();
}

void *read_device(const void *from, size_t bytes)
{
    void *host = host_zeros(bytes);
    tested.api->download(tested.queue, host, from, bytes);
    finish_queue();
    return host;
}

static size_t count_written(const unsigned char *bytes, size_t n, size_t *first)
{
    size_t n_written = 0;
    for (size_t i = 0; i < n; i++)
        if (bytes[i] != POISON && n_written++ == 0)
            *first = i;
    return n_written;
}

void expect_unwritten(const char *name, const void *rows, size_t first_row, size_t end_row, size_t row_bytes)
{
    size_t first = 0;
    size_t n_written = count_written((const unsigned char *)rows + first_row * row_bytes,
                                     (end_row - first_row) * row_bytes, &first);
    EXPECT(!n_written, "%s: %zu bytes of padding were written, from row %zu, word %zu", name, n_written,
           first_row + first / row_bytes, first % row_bytes / 4);
}

void check_guards(void)
{
    for (const struct buffer *buffer = buffers; buffer; buffer = buffer->next) {
        for (size_t after = 0; buffer->guarded_name && after < 2; after++) {
            const char *guard = buffer->on_device + after * (GUARD_BYTES + buffer->bytes);
            size_t first = 0, n_written = count_written(read_device(guard, GUARD_BYTES), GUARD_BYTES, &first);
            EXPECT(!n_written, "%s (%zu bytes): %zu bytes were written outside it, from offset %td",
                   buffer->guarded_name, buffer->bytes, n_written,
                   guard + first - (buffer->on_device + GUARD_BYTES));
        }
    }
}

void free_trial_memory(void)
{
    while (buffers) {
        struct buffer *buffer = buffers;
        buffers = buffer->next;
        if (buffer->on_device)
            tested.api->release(tested.device, buffer->on_device);
        if (buffer->pinned)
            tested.api->release_pinned(tested.device, buffer->pinned);
        free(buffer);
    }
}
