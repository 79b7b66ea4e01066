/* Writes batch jobs and reads their results. JSON is spelt with ' for ". */
#pragma once

#include "tests/cli/harness.h"

#include <jansson.h>

/* One thread, since these models are too small to share. */
#define BATCH "voltaic batch -dev CPU -t 1 "
#define FILES " -i in.jsonl -o out.jsonl "

#define run_jobs_in_scratch(tests) cmocka_run_group_tests(tests, enter_scratch, leave_jobs)
int leave_jobs(void **state);

/* Empties in.jsonl, and removes out.jsonl. */
void new_job(void);
__attribute__((format(printf, 1, 2))) void add_line(const char *format, ...);

/* A new job of lines with the ids r1, r2 and so on. */
void new_plain_job(int n_lines);

/* These values live until the scratch folder is left. */
json_t *kept_json(json_t *value);
json_t *read_records(const char *path); /* an array; every line must be whole */
json_t *run_job(const char *flags, int status);

/* Runs a job of one line, which must succeed, and returns the response's body. */
json_t *answer_to(const char *flags, const char *line);

/* Asserts that there is exactly one. */
json_t *record_of_line(const json_t *records, int line);
json_t *body_of_line(const json_t *records, int line);

/* Follows a path such as "choices.0.text", which must exist. */
json_t *at(const json_t *value, const char *path);
const char *text_at(const json_t *value, const char *path);
int count_at(const json_t *value, const char *path);

void assert_json(const json_t *value, const char *expected);
void assert_error(const json_t *records, int line, const char *code, const char *part_of_message);
void assert_near(double got, double want, double bound);

/* Line by line, the same ids and choices, and no others. */
void assert_same_results(const json_t *got, const json_t *want);
