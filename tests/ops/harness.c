#include "tests/ops/harness.h"

#include "tests/ops/memory.h"
#include "tests/ops/random.h"

#include <fnmatch.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#undef fail /* cmocka has its own */
#include <cmocka.h>

enum { MAX_CASES = 4096, FULL_REPORTS = 4, BRIEF_REPORTS = 24, CPU_THREADS = 3 };
static const char RESUME_VARIABLE[] = "VOLTAIC_TEST_OPS_RESUME";

struct test_case {
    char name[96];
    enum where where;
    case_function *run;
    int variant;
};

struct back_end tested;

static struct test_case cases[MAX_CASES];
static int n_cases;
static struct back_end cpu, card;
static char **arguments;

static struct {
    const struct test_case *test;
    char trial[512];
    int n_wrong;
    double margin;
    bool skipped;
    jmp_buf end;
} running;

void add_case(enum where where, case_function *run, int variant, const char *name, ...)
{
    if (where & ON_CARD && (strstr(name, "matmul/") == name || strstr(name, "attention/") == name))
        where |= ON_TENSOR_ROUTE;
    for (enum where one = ON_CPU; one <= ON_TENSOR_ROUTE; one *= 2) {
        if (!(where & one))
            continue;
        if (n_cases == MAX_CASES)
            abort();
        struct test_case *test = &cases[n_cases++];
        *test = (struct test_case){.where = one, .run = run, .variant = variant};
        int length = snprintf(test->name, sizeof test->name, "%s/",
                              one == ON_CPU    ? "cpu"
                              : one == ON_CARD ? "cuda"
                                               : "cuda/tensor");
        va_list values;
        va_start(values, name);
        vsnprintf(test->name + length, sizeof test->name - length, name, values);
        va_end(values);
    }
}

static void end_trial(void)
{
    finish_queue();
    check_guards();
    free_trial_memory();
}

void begin_trial(const char *description, ...)
{
    end_trial();
    va_list values;
    va_start(values, description);
    vsnprintf(running.trial, sizeof running.trial, description, values);
    va_end(values);
    seed_random(running.trial);
}

static void report(bool is_last, const char *format, va_list values)
{
    if (++running.n_wrong > BRIEF_REPORTS && !is_last)
        return;
    char text[2048];
    vsnprintf(text, sizeof text, format, values);
    if (running.n_wrong > FULL_REPORTS)
        text[strcspn(text, "\n")] = '\0';
    fprintf(stderr, "WRONG %s [%s]\n  %s\n", running.test->name, running.trial, text);
}

void report_wrong(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    report(false, format, values);
    va_end(values);
}

void note_margin(double ratio)
{
    running.margin = fmax(running.margin, ratio);
}

void abandon_case(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    report(true, format, values);
    va_end(values);
    longjmp(running.end, 1);
}

void skip_case(void)
{
    running.skipped = true;
    longjmp(running.end, 1);
}

void require_ok(enum status status, const struct error *err)
{
    if (status)
        abandon_case("%s", err->message);
}

void finish_queue(void)
{
    struct error err;
    require_ok(tested.api->queue_wait(tested.queue, &err), &err);
}

/* Opens the device at its first use, and gives each case a queue that has not failed. */
static void take_back_end(enum where where)
{
    struct back_end *back_end = where == ON_CPU ? &cpu : &card;
    struct error err;
    int n_cards;
    if (!back_end->device) {
        if (where != ON_CPU && cuda_count(&n_cards, &err))
            skip_case();
        require_ok(where == ON_CPU ? cpu_open(&cpu.device, CPU_THREADS, &err)
                                   : cuda_open(&card.device, 0, &err),
                   &err);
        /* Splits, tiles and scratch follow from the count of SMs, so any card can try another's. */
        const char *n_sms = getenv("VOLTAIC_TEST_SMS");
        if (where != ON_CPU && n_sms)
            card.device->n_cores = (int)strtol(n_sms, NULL, 10);
        back_end->api = back_end->device->api;
        back_end->ops = back_end->device->ops;
    }
    tested = *back_end;
    require_ok(tested.api->queue_open(tested.device, &tested.queue, &err), &err);
    if (!tested.poison)
        tested.poison = back_end->poison = make_poison();
    tested.on_tensor_cores = where == ON_TENSOR_ROUTE;
}

void move_to_cpu(void)
{
    end_trial();
    tested.api->queue_close(tested.queue);
    tested.queue = NULL;
    take_back_end(ON_CPU);
}

struct blas *tested_blas(void)
{
    if (!tested.on_tensor_cores || tested.blas)
        return tested.blas;
    /* The least that it takes, so that the largest matrices go in pieces. */
    size_t bytes = tested.ops->card->blas_memory_bytes(0);
    struct error err;
    require_ok(tested.api->allocate(tested.device, &tested.blas_memory, bytes, &err), &err);
    enum status status =
        tested.ops->card->blas_open(tested.device, &tested.blas, tested.blas_memory, bytes, &err);
    if (status == ERR_UNSUPPORTED)
        skip_case();
    require_ok(status, &err);
    return tested.blas;
}

static void close_blas(void)
{
    struct error err;
    (void)tested.api->queue_wait(tested.queue, &err); /* the case has reported any failure */
    tested.ops->card->blas_close(tested.device, tested.blas);
    tested.api->release(tested.device, tested.blas_memory);
}

/* After a fault, CUDA fails every call until the process ends. */
static bool card_has_faulted(void)
{
    struct error err;
    struct queue *queue;
    if (card.api->queue_open(card.device, &queue, &err))
        return true;
    enum status status = card.api->queue_wait(queue, &err);
    card.api->queue_close(queue);
    return status;
}

static void restart_after(const struct test_case *test)
{
    char next[16];
    snprintf(next, sizeof next, "%d", (int)(test - cases) + 1);
    setenv(RESUME_VARIABLE, next, 1);
    printf("[  FAILED  ] %s\nThe card has faulted. A new process takes the other cases.\n", test->name);
    fflush(stdout);
    execv("/proc/self/exe", arguments);
    perror("restarting");
}

static void run_case(void **state)
{
    memset(&running, 0, sizeof running);
    running.test = *state;
    tested = (struct back_end){0};
    if (!setjmp(running.end)) {
        take_back_end(running.test->where);
        running.test->run(running.test->variant);
        end_trial();
    }
    if (tested.blas_memory)
        close_blas();
    if (tested.queue)
        tested.api->queue_close(tested.queue);
    free_trial_memory();

    if (running.n_wrong && running.test->where != ON_CPU && card.device && card_has_faulted())
        restart_after(running.test);
    if (running.n_wrong)
        fail_msg("%d checks failed", running.n_wrong);
    if (running.skipped)
        skip();
    if (running.margin > 0)
        printf("             the worst error is %.2f of its bound\n", running.margin);
}

static void close_back_end(const struct back_end *back_end)
{
    if (!back_end->device)
        return;
    back_end->api->release(back_end->device, back_end->poison);
    back_end->api->close(back_end->device);
}

static bool matches(const char *name, const char *filter)
{
    char pattern[1024];
    snprintf(pattern, sizeof pattern, "*@(%s)*", filter);
    return fnmatch(pattern, name, FNM_EXTMATCH) == 0;
}

int main(int argc, char **argv)
{
    if (argc > 3 || (argc > 1 && argv[1][0] == '-')) {
        fputs("usage: test_ops [FILTER [SKIP_FILTER]]\n"
              "A filter matches any part of a name, and may hold * and |: 'cuda/matmul|cuda/*/D256' large\n",
              stderr);
        return 2;
    }
    arguments = argv;
    setvbuf(stdout, NULL, _IOLBF, 0);
    add_check_cases();
    add_queue_cases();
    add_embed_cases();
    add_form_input_cases();
    add_rescale_cases();
    add_matmul_cases();
    add_experts_cases();
    add_expert_cache_cases();
    add_attention_cases();
    add_index_cases();
    add_delta_net_cases();
    add_stream_cases();
    add_sample_cases();
    add_draft_cases();
    add_narrow_cases();
    add_sum_rows_cases();
    add_plain_page_cases();
    add_graph_cases();

    static struct CMUnitTest tests[MAX_CASES];
    size_t n_tests = 0;
    const char *resume = getenv(RESUME_VARIABLE);
    for (long i = resume ? strtol(resume, NULL, 10) : 0; i < n_cases; i++)
        if ((argc < 2 || matches(cases[i].name, argv[1])) && (argc < 3 || !matches(cases[i].name, argv[2])))
            tests[n_tests++] =
                (struct CMUnitTest){.name = cases[i].name, .test_func = run_case, .initial_state = &cases[i]};
    int n_failed = _cmocka_run_group_tests("ops", tests, n_tests, NULL, NULL);
    close_back_end(&cpu);
    close_back_end(&card);
    if (resume)
        fputs("An earlier case faulted the card, so these totals are incomplete.\n", stderr);
    else if (!n_tests)
        fputs("No case matches.\n", stderr);
    return n_failed || resume || !n_tests;
}
