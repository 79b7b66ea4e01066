/* Runs shell lines in a scratch folder that holds `voltaic` and copies of the test models. Cards are
 * hidden, so that the results hold on any machine. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <sys/types.h>

/* A model with a byte-level tokenizer, where a byte's id is its value, and no BOS. */
#define BYTES " -m qwen2.gguf "
/* One with SentencePiece, and BOS 1. */
#define PIECES " -m llama.gguf "
#define ON_CPU " -dev CPU -t 2 "

#define TEST(name) static void name(__attribute__((unused)) void **state)
#define run_in_scratch(tests) cmocka_run_group_tests(tests, enter_scratch, leave_scratch)
int enter_scratch(void **state);
int leave_scratch(void **state);

/* The strings live until the scratch folder is left. */
struct result {
    const char *line;
    int status; /* negative: the signal that killed it */
    const char *out, *err;
};

__attribute__((format(printf, 1, 2))) struct result shell(const char *format, ...);

/* Starts one command, which is the process returned. It prints to the files `out` and `err`. */
__attribute__((format(printf, 1, 2))) pid_t start(const char *format, ...);
void await_text(pid_t process, const char *path, const char *text);
struct result finish(pid_t process);

/* Asserts status 0, and returns standard output. */
const char *output_of(struct result result);
/* Asserts the status, an empty standard output, and "voltaic: MESSAGE" as all of standard error. */
void assert_refused(struct result result, int status, const char *message);
/* Asserts the status, and a part of standard error. */
void assert_says(struct result result, int status, const char *part);
void assert_contains(const char *text, const char *part);

const char *read_text(const char *path);
void write_bytes(const char *path, const char *bytes, size_t n_bytes);
#define write_literal(path, literal) write_bytes(path, literal, sizeof(literal) - 1)

/* Copies a file, with every `old` replaced by a string of the same length. */
void copy_replacing(const char *to, const char *from, const char *old, const char *replacement);

/* Copies a model, with one byte replaced: that at `distance` past the first occurrence of `name`. */
void copy_poking(const char *to, const char *from, const char *name, size_t distance, uint8_t byte);

/* Skips the test unless $VOLTAIC_TEST_DATA is set. */
void need_outside_data(void);
