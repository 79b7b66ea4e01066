/* Step descriptors and page tables for a trial. */
#pragma once

#include "kernels/step.h"

struct span_plan {
    int32_t n_rows, position, slot;
};

/* Spans of one row come first. A span of no rows ends the list. */
struct step_plan {
    struct span_plan spans[72];
    int32_t padding_rows;
};

struct test_step {
    struct step host, device;
};

/* The shape that just holds a plan, its padding and max_outputs. */
struct step_shape shape_of(const struct step_plan *plan, int32_t max_outputs);
struct test_step new_step(struct step_shape shape);
/* Writes the host's copy: no outputs, tokens of 0, and nonsense wherever the counts do not reach. */
void plan_step(const struct test_step *step, const struct step_plan *plan);
void send_step(const struct test_step *step);
/* A new step, on the device too. The spans' first_row is ignored. */
struct test_step send_spans(const struct step_span *spans, int n_spans, int32_t padding_rows);
struct test_step planned_step(const struct step_plan *plan);

enum { CHUNK_SPAN_ROWS = 14 };
/* A sequence's next span: a round, a row that runs ahead, or a chunk. Some of the last one's log stands. */
struct step_span next_span(struct step_span last);

/* Such as "1@63 17@0 +2": rows@position of each span, then the padding. Valid until the next call. */
const char *describe_plan(const struct step_plan *plan);

struct test_pages {
    struct page_table host, device;
    int32_t n_slots, n_pages; /* n_pages includes some that no slot owns */
};

/* Gives each span's slot the pages up to the span's end, shuffled, from first_page on. Other entries are −1.
 */
struct test_pages assign_pages(const struct step_plan *plan, int32_t first_page);
/* Likewise, but each slot's pages wrap round the smallest ring that holds its span and the span's window. */
struct test_pages assign_rings(const struct step_plan *plan, int32_t first_page, int32_t window);
/* The same pages, in a table that has room for longer contexts. */
struct test_pages widen_table(struct test_pages pages, int32_t pages_per_slot);
