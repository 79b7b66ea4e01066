/* Runs each case on each back end. A case is a series of trials. A wrong result is reported and the case goes
 * on, so that one run on a card shows everything that is wrong. */
#pragma once

#include "kernels/ops.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define PRINTF(index) __attribute__((format(printf, index, (index) + 1)))

struct back_end {
    struct device *device;
    struct queue *queue;
    const struct device_api *api;
    const struct op_table *ops;
    bool on_tensor_cores;
    struct blas *blas;
    void *blas_memory;
    void *poison; /* POISON_BYTES of device memory, to copy from */
};

extern struct back_end tested;

/* NULL off the tensor route. Skips the case if there is no cuBLAS. */
struct blas *tested_blas(void);

/* A card's matmul and attention cases also run on its tensor route. */
enum where { ON_CPU = 1, ON_CARD = 2, ON_BOTH = ON_CPU | ON_CARD, ON_TENSOR_ROUTE = 4 };
typedef void case_function(int variant);

PRINTF(4) void add_case(enum where where, case_function *run, int variant, const char *name, ...);

void add_attention_cases(void);
void add_check_cases(void);
void add_delta_net_cases(void);
void add_draft_cases(void);
void add_embed_cases(void);
void add_expert_cache_cases(void);
void add_experts_cases(void);
void add_form_input_cases(void);
void add_graph_cases(void);
void add_index_cases(void);
void add_matmul_cases(void);
void add_narrow_cases(void);
void add_plain_page_cases(void);
void add_queue_cases(void);
void add_rescale_cases(void);
void add_sample_cases(void);
void add_stream_cases(void);
void add_sum_rows_cases(void);

/* Ends the last trial, which frees its memory. The description heads each report, and seeds the random
 * numbers, so a trial has the same data on every back end and under every filter. */
PRINTF(1) void begin_trial(const char *description, ...);

/* Ends the trial, and runs the rest of the case on the CPU back end. */
void move_to_cpu(void);

PRINTF(1) void report_wrong(const char *format, ...);
#define EXPECT(condition, ...) ((condition) ? (void)0 : report_wrong(__VA_ARGS__))

/* Keeps the case's greatest ratio of an error to its bound, which shows how tight the bounds are. */
void note_margin(double ratio);

/* These end the case. */
PRINTF(1) _Noreturn void abandon_case(const char *format, ...);
_Noreturn void skip_case(void);
void require_ok(enum status status, const struct error *err);

/* Waits for the queue, and ends the case if it has failed. */
void finish_queue(void);
