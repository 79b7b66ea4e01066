/* Seeded data for trials, the same on every back end. It lasts until the trial ends. */
#pragma once

#include "engine/doctor/internal.h"

/* With 500 rows, these give 60 to 160 SMs enough tiles to prefer the GEMM. The last tiles are partial. */
enum { WIDTH = 1024, N_OUT = 1000 };
enum { N_SLOTS = 5, SLOT_PAGES = 6, N_PAGES = N_SLOTS * SLOT_PAGES, DEPTH = 300 };
#define EPSILON 1e-6F

/* Device memory, zeroed so that an earlier trial's result cannot stand in for a missing one. */
void *take_zeros(struct site *site, size_t bytes);
/* Host memory, from which place_bytes copies to the device. */
void *stage_bytes(struct site *site, size_t bytes);
void *place_bytes(struct site *site, const void *staged, size_t bytes);

float *place_between(struct site *site, size_t count, float low, float high);
float *place_noise(struct site *site, size_t count); /* with an RMS of 1 */
struct matrix place_stack(struct site *site, enum tensor_type type, int n_in, int n_out, int count);
struct page_table place_pages(struct site *site);

/* Spans of one row come first. Each span has an output, which samples a token unless the span has no seed. */
struct step place_step(struct site *site, const struct step_span *spans, int n_spans);

#define STEP(site, ...)                                                                                      \
    place_step(site, (struct step_span[]){__VA_ARGS__}, COUNT(((struct step_span[]){__VA_ARGS__})))
