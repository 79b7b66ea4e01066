/* A card would follow a bad step descriptor out of bounds in silence. Here it fails the queue. */
#include "kernels/cpu/cpu.h"

static bool within(int32_t count, int32_t most)
{
    return count >= 0 && count <= most;
}

static bool span_is_sound(const struct step *step, int32_t index)
{
    const struct step_span *span = &step->spans[index];
    if (span->n_rows < 1 || !within(span->first_row, step->counts->n_rows - span->n_rows) ||
        span->position < 0 || span->slot < 0 || !within(span->parity, 1) ||
        !within(span->n_drafts, step->shape.has_drafts ? span->n_rows - 1 : 0) ||
        !within(span->n_logged, span->position ? span->n_rows : 0))
        return false;
    for (int32_t i = 0; i < span->n_rows; i++) {
        const struct step_row *row = &step->rows[span->first_row + i];
        if (row->slot != span->slot || row->position != span->position + i)
            return false;
    }
    if (index < step->counts->n_decodes)
        return step->shape.has_decodes && span->n_rows == 1 && span->first_row == index;
    return step->shape.has_chunks;
}

enum status cpu_check_step(struct cpu_device *device, const char *command, const struct step *step,
                           struct error *err)
{
    const struct step_counts *counts = step->counts;
    if (CHECK_REGIONS(device, command, err, {"step", counts, step_bytes(step->shape)}))
        return err->status;
    if (!within(counts->n_rows, step->shape.max_rows) || !within(counts->n_spans, step->shape.max_spans) ||
        !within(counts->n_outputs, step->shape.max_outputs) || !within(counts->n_decodes, counts->n_spans))
        return fail(err, ERR_DEVICE, "%s: a step of %d rows, %d spans and %d outputs exceeds its shape",
                    command, counts->n_rows, counts->n_spans, counts->n_outputs);
    for (int32_t i = 0; i < count_pieces(step->shape); i++)
        if (step->piece_counts[i] != outputs_in_piece(step->shape, i, counts->n_outputs))
            return fail(err, ERR_DEVICE, "%s: piece %d disagrees with the step's count of outputs", command,
                        i);
    int64_t n_rows = 0;
    for (int32_t i = 0; i < counts->n_spans; i++) {
        if (!span_is_sound(step, i))
            return fail(err, ERR_DEVICE, "%s: span %d disagrees with the step's rows or shape", command, i);
        n_rows += step->spans[i].n_rows;
    }
    if (n_rows != counts->n_rows)
        return fail(err, ERR_DEVICE, "%s: the spans do not cover the step's %d rows", command,
                    counts->n_rows);
    return STATUS_OK;
}

enum status cpu_check_pages(struct cpu_device *device, const char *command, const struct step *step,
                            struct page_table pages, struct region first_page, struct error *err)
{
    size_t end_of_pages = 0;
    for (int32_t i = 0; i < step->counts->n_spans; i++) {
        const struct step_span *span = &step->spans[i];
        size_t first = (size_t)span->slot * pages.pages_per_slot;
        int32_t n_pages = (span->position + span->n_rows - 1) / PAGE_TOKENS + 1;
        if (n_pages > pages.pages_per_slot)
            return fail(err, ERR_DEVICE, "%s: span %d passes the end of its page table", command, i);
        if (CHECK_REGIONS(device, command, err,
                          {"pages", pages.entries, (first + n_pages) * sizeof(int32_t)}))
            return err->status;
        for (int32_t p = 0; p < n_pages; p++) {
            int32_t page = pages.entries[first + p];
            if (page < 0)
                return fail(err, ERR_DEVICE, "%s: page %d of slot %d is unassigned", command, p, span->slot);
            if ((size_t)page >= end_of_pages)
                end_of_pages = (size_t)page + 1;
        }
    }
    return CHECK_REGIONS(device, command, err,
                         {first_page.name, first_page.start, end_of_pages * first_page.bytes});
}

enum status cpu_check_log(struct cpu_device *device, const char *command, const struct step_span *span,
                          int32_t max_logged, struct region first_slot, struct error *err)
{
    if (!within(span->n_pending, span->position ? max_logged : 0) || span->n_drafts > span->n_logged ||
        span->n_logged > max_logged)
        return fail(err, ERR_DEVICE, "%s: a span of slot %d disagrees with a log of %d rows", command,
                    span->slot, max_logged);
    return CHECK_REGIONS(device, command, err,
                         {first_slot.name, first_slot.start, (span->slot + 1) * first_slot.bytes});
}

enum status cpu_check_cache(struct cpu_device *device, const char *command, const struct step *step,
                            const struct attention_shape *shape, const struct kv_cache *cache,
                            struct error *err)
{
    struct region keys = {"keys", cache->keys, kv_page_bytes(shape, shape->key_type)};
    struct region values = {"values", cache->values, kv_page_bytes(shape, shape->value_type)};
    if (cpu_check_step(device, command, step, err) ||
        cpu_check_pages(device, command, step, cache->pages, keys, err))
        return err->status;
    return shape->tail_size ? STATUS_OK : cpu_check_pages(device, command, step, cache->pages, values, err);
}
