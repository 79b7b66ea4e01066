/* A batch's output, which is also its only record of what is done. */
#pragma once

#include "cli/commands/batch/earlier.h"

struct output {
    int fd;
    const char *name;
    bool is_resumable;           /* a regular file, which we hold locked */
    off_t n_bytes;               /* of its whole lines */
    bool is_torn, lacks_newline; /* its last line, until something is written */
    struct earlier earlier;
};

/* Checks that the file can be written and is no other file of the batch, and reads what it holds without
 * changing it. Close it even after a failure. */
enum outcome output_open(struct output *output, const struct settings *settings, uint64_t model_digest);

/* Finds a disk that is full already, before a long load. */
enum outcome output_check_room(const struct output *output);

/* After a success, takes the obsolete errors out of the file. Returns `outcome`, unless only the close
 * failed. */
enum outcome output_close(struct output *output, enum outcome outcome);

/* Writes a response, or with NULL the entry's error. */
enum outcome output_write(struct output *output, const struct entry *entry, json_t *body);
