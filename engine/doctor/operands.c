#include "engine/doctor/operands.h"

#include "kernels/random_block.h"

#include <assert.h>

static const float UNIT_RMS = 1.732F;

void *take_zeros(struct site *site, size_t bytes)
{
    void *memory = arena_take(&site->memory, bytes);
    assert(site->memory.used <= SITE_BYTES);
    site->device->api->zero(site->queue, memory, bytes);
    return memory;
}

void *stage_bytes(struct site *site, size_t bytes)
{
    void *host = arena_take(&site->staging, bytes);
    assert(host && site->staging.used <= STAGING_BYTES);
    return host;
}

void *place_bytes(struct site *site, const void *staged, size_t bytes)
{
    void *memory = take_zeros(site, bytes);
    site->device->api->upload(site->queue, memory, staged, bytes);
    return memory;
}

static float random_between(struct site *site, float low, float high)
{
    return low + (high - low) * (float)(random_bits(site) >> 40) * 0x1p-24F;
}

float *place_between(struct site *site, size_t count, float low, float high)
{
    float *values = stage_bytes(site, count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = random_between(site, low, high);
    return place_bytes(site, values, count * sizeof *values);
}

float *place_noise(struct site *site, size_t count)
{
    return place_between(site, count, -UNIT_RMS, UNIT_RMS);
}

static void fill_matrix(struct site *site, struct matrix matrix)
{
    enum tensor_type type = matrix.type;
    int block_bytes = type_info(type)->block_bytes;
    size_t bytes = type_bytes(type, (size_t)matrix.n_out * matrix.n_in);
    uint8_t *file = stage_bytes(site, bytes);
    for (size_t at = 0; at < bytes; at += block_bytes) {
        float size = random_between(site, 0.03F, 0.05F);
        for (int i = 0; i < block_bytes; i++)
            file[at + i] = (uint8_t)random_bits(site);
        set_block_size(file + at, type, random_bits(site) & 1 ? size : -size);
    }
    site->device->ops->repack(site->queue, &matrix, place_bytes(site, file, bytes), 0, matrix.n_out);
}

struct matrix place_stack(struct site *site, enum tensor_type type, int n_in, int n_out, int count)
{
    struct matrix first = {.type = type, .n_in = n_in, .n_out = n_out};
    size_t pitch = stack_pitch(site->device->ops->matrix_bytes(&first));
    first.data = take_zeros(site, count * pitch);
    for (int i = 0; i < count; i++)
        fill_matrix(site,
                    (struct matrix){(char *)first.data + i * pitch, type, .n_in = n_in, .n_out = n_out});
    return first;
}

struct step place_step(struct site *site, const struct step_span *spans, int n_spans)
{
    struct step_counts counts = {.n_spans = n_spans, .n_outputs = n_spans};
    for (int i = 0; i < n_spans; i++) {
        counts.n_rows += spans[i].n_rows;
        counts.n_decodes += spans[i].n_rows == 1;
    }
    struct step_shape shape = {
        counts.n_rows, n_spans, n_spans, counts.n_decodes > 0,
        .has_chunks = counts.n_decodes<n_spans, .has_top_logprobs = spans->sampling.n_top_logprobs> 0};
    struct step step = step_at(stage_bytes(site, step_bytes(shape)), shape);
    *step.counts = counts;
    for (int i = 0, row = 0; i < n_spans; i++) {
        step.spans[i] = spans[i];
        step.spans[i].first_row = row;
        for (int r = 0; r < spans[i].n_rows; r++)
            step.rows[row++] =
                (struct step_row){(int32_t)(random_bits(site) % N_OUT), spans[i].position + r, spans[i].slot};
        step.outputs[i] = (struct step_output){row - 1, i, spans[i].sampling.seed ? TARGET_SAMPLE : i};
    }
    return step_at(place_bytes(site, step.counts, step_bytes(shape)), shape);
}

struct page_table place_pages(struct site *site)
{
    int32_t *entries = stage_bytes(site, N_PAGES * sizeof *entries);
    for (int i = 0; i < N_PAGES; i++)
        entries[i] = 7 * i % N_PAGES;
    return (struct page_table){place_bytes(site, entries, N_PAGES * sizeof *entries), SLOT_PAGES};
}
