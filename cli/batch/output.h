/* A job's output, which is also its only record of what is done. */
#pragma once

#include "cli/batch/input.h"

struct output {
    int fd;
    const char *name;
    bool is_resumable; /* a regular file, which we hold locked */
    off_t n_bytes;     /* of its whole lines */
    json_t *earlier;   /* by key, the lines that it held when opened: true for a result, false for an error */
};

/* Checks that the file can be written and is no other file of the job, reads what it holds, and drops a torn
 * last line. Close it even after a failure. */
enum outcome output_open(struct output *output, const struct settings *settings);

/* Finds a disk that is full already, before a long load. */
enum outcome output_check_room(const struct output *output);

/* Returns `outcome`, unless only the close failed. */
enum outcome output_close(struct output *output, enum outcome outcome);

enum earlier_result { NOT_RUN, ANSWERED, REFUSED };
enum outcome output_find(const struct output *output, const struct entry *entry, enum earlier_result *result);

/* Writes a response, or with NULL the entry's error. */
enum outcome output_write(struct output *output, const struct entry *entry, json_t *body);
