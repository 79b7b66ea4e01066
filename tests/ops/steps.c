#include "tests/ops/steps.h"

#include "tests/ops/harness.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"

#include <stdio.h>
#include <string.h>

enum { NONSENSE = 0x3f, SPARE_PAGES = 3 };

struct step_shape shape_of(const struct step_plan *plan, int32_t max_outputs)
{
    struct step_shape shape = {
        .max_rows = plan->padding_rows,
        .max_spans = plan->padding_rows > 0,
        .max_outputs = max_outputs,
    };
    for (const struct span_plan *span = plan->spans; span->n_rows; span++) {
        shape.max_rows += span->n_rows;
        shape.max_spans++;
        shape.has_decodes |= span->n_rows == 1;
        shape.has_chunks |= span->n_rows > 1;
    }
    return shape;
}

struct test_step new_step(struct step_shape shape)
{
    void *host = host_zeros(step_bytes(shape));
    return (struct test_step){step_at(host, shape), step_at(device_input(host, step_bytes(shape)), shape)};
}

void plan_step(const struct test_step *step, const struct step_plan *plan)
{
    struct step_counts *counts = memset(step->host.counts, NONSENSE, step_bytes(step->host.shape));
    *counts = (struct step_counts){0};
    for (const struct span_plan *span = plan->spans; span->n_rows; span++) {
        step->host.spans[counts->n_spans++] = (struct step_span){.first_row = counts->n_rows,
                                                                 .n_rows = span->n_rows,
                                                                 .position = span->position,
                                                                 .slot = span->slot};
        counts->n_decodes += span->n_rows == 1;
        for (int32_t i = 0; i < span->n_rows; i++)
            step->host.rows[counts->n_rows++] = (struct step_row){0, span->position + i, span->slot};
    }
}

void send_step(const struct test_step *step)
{
    write_piece_counts(step->host);
    write_device(step->device.counts, step->host.counts, step_bytes(step->host.shape));
}

struct test_step send_spans(const struct step_span *spans, int n_spans, int32_t padding_rows)
{
    struct step_plan plan = {.padding_rows = padding_rows};
    for (int i = 0; i < n_spans; i++)
        plan.spans[i] = (struct span_plan){spans[i].n_rows, spans[i].position, spans[i].slot};
    struct step_shape shape = shape_of(&plan, 0);
    shape.has_drafts = true;
    struct test_step step = new_step(shape);
    plan_step(&step, &plan);
    for (int i = 0; i < n_spans; i++) {
        int32_t first_row = step.host.spans[i].first_row;
        step.host.spans[i] = spans[i];
        step.host.spans[i].first_row = first_row;
    }
    send_step(&step);
    return step;
}

struct test_step planned_step(const struct step_plan *plan)
{
    struct test_step step = new_step(shape_of(plan, 0));
    plan_step(&step, plan);
    send_step(&step);
    return step;
}

struct step_span next_span(struct step_span last)
{
    int32_t n_pending = random_below(last.n_logged + 1), kind = random_below(5);
    struct step_span span = {.n_rows = kind == 0   ? 1
                                       : kind == 1 ? CHUNK_SPAN_ROWS
                                                   : 1 + random_below(NARROW_ROWS),
                             .position = last.position + last.n_rows - last.n_logged + n_pending,
                             .slot = last.slot,
                             .parity = 1 - last.parity,
                             .n_pending = n_pending};
    span.n_drafts = kind > 1 && span.position ? span.n_rows - 1 : 0;
    span.n_logged = kind == 0 && span.position ? 1 : span.n_drafts;
    return span;
}

const char *describe_plan(const struct step_plan *plan)
{
    static char text[COUNT(plan->spans) * 24];
    size_t length = 0;
    for (const struct span_plan *span = plan->spans; span->n_rows; span++)
        length += snprintf(text + length, sizeof text - length, "%d@%d ", span->n_rows, span->position);
    snprintf(text + length, sizeof text - length, "+%d", plan->padding_rows);
    return text;
}

static int32_t count_pages(const struct span_plan *span)
{
    return (span->position + span->n_rows + PAGE_TOKENS - 1) / PAGE_TOKENS;
}

/* The last page may be the first again, if the two use different parts of it. */
static int32_t count_ring_pages(const struct span_plan *span, int32_t window)
{
    if (!window || window > span->position)
        return count_pages(span);
    return (window - 1 + span->n_rows + PAGE_TOKENS - 1) / PAGE_TOKENS;
}

struct test_pages assign_pages(const struct step_plan *plan, int32_t first_page)
{
    return assign_rings(plan, first_page, 0);
}

struct test_pages assign_rings(const struct step_plan *plan, int32_t first_page, int32_t window)
{
    int32_t n_slots = 0, pages_per_slot = 0, n_pages = SPARE_PAGES;
    for (const struct span_plan *span = plan->spans; span->n_rows; span++) {
        n_slots = span->slot < n_slots ? n_slots : span->slot + 1;
        pages_per_slot = count_pages(span) < pages_per_slot ? pages_per_slot : count_pages(span);
        n_pages += count_ring_pages(span, window);
    }
    size_t bytes = (size_t)n_slots * pages_per_slot * sizeof(int32_t);
    int32_t *entries = memset(host_zeros(bytes), 0xff, bytes);
    const int32_t *order = random_order(n_pages);
    for (const struct span_plan *span = plan->spans; span->n_rows; span++) {
        int32_t ring_pages = count_ring_pages(span, window);
        for (int32_t i = 0; i < count_pages(span); i++)
            entries[span->slot * pages_per_slot + i] = first_page + order[i % ring_pages];
        order += ring_pages;
    }
    return (struct test_pages){{entries, pages_per_slot},
                               {device_input(entries, bytes), pages_per_slot},
                               n_slots,
                               first_page + n_pages};
}

struct test_pages widen_table(struct test_pages pages, int32_t pages_per_slot)
{
    size_t n_old = pages.host.pages_per_slot, bytes = sizeof(int32_t) * pages.n_slots * pages_per_slot;
    int32_t *entries = memset(host_zeros(bytes), 0xff, bytes);
    for (size_t slot = 0; slot < (size_t)pages.n_slots; slot++)
        memcpy(entries + slot * pages_per_slot, pages.host.entries + slot * n_old, n_old * sizeof *entries);
    pages.host = (struct page_table){entries, pages_per_slot};
    pages.device = (struct page_table){device_input(entries, bytes), pages_per_slot};
    return pages;
}
