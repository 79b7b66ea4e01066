/* The input and output that voltaic_logits.c and llama_logits.c share. */
#ifndef TOOLS_LOGITS_IO_H
#define TOOLS_LOGITS_IO_H

#include <err.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_IDS = 1 << 18 };

/* Token ids from standard input, one a line, as `voltaic tokenize` prints them. Returns their count. */
static inline int32_t read_ids(int32_t ids[MAX_IDS])
{
    int32_t n_ids = 0;
    char line[32];
    while (fgets(line, sizeof line, stdin)) {
        char *end;
        long id = strtol(line, &end, 10);
        if (end == line || (*end && *end != '\n') || id < 0 || id > INT32_MAX)
            errx(1, "line %d of standard input is not a token id", n_ids + 1);
        if (n_ids == MAX_IDS)
            errx(1, "more than %d token ids", MAX_IDS);
        ids[n_ids++] = (int32_t)id;
    }
    if (!n_ids)
        errx(1, "no token ids on standard input");
    return n_ids;
}

static inline void write_logits(const float *logits, size_t n_logits)
{
    if (fwrite(logits, sizeof *logits, n_logits, stdout) != n_logits || fflush(stdout))
        err(1, "writing the logits");
}

#endif
