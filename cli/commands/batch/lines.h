/* Splits a file or a stream into lines, without waiting for a stream unless asked to. */
#pragma once

#include "cli/api/text.h"
#include "cli/common/console.h"

#include <sys/types.h>

/* Set the first three, and zero the rest. */
struct line_reader {
    int fd;
    const char *name; /* for messages */
    size_t max_line_bytes;

    struct buffer held;
    size_t start;      /* of the next line in it */
    size_t n_searched; /* from `start`, with no newline in them */
    bool is_overlong, is_at_end;
    int64_t n_lines;
    off_t n_bytes_read;
    off_t n_whole_bytes; /* up to and including the last newline that was passed */
};

/* Its bytes live until the next call. They hold no byte-order mark, and no space at either end. */
struct line {
    int64_t number; /* from 1, and counting blank lines; 0: there is no line */
    const char *bytes;
    size_t length;
    bool is_overlong; /* only its start is here */
    bool has_newline;
};

/* The next line that is not blank. There is none at the end, or if one is yet to come and not `may_wait`. */
enum outcome read_line(struct line_reader *reader, struct line *line, bool may_wait);

void line_reader_free(struct line_reader *reader);
