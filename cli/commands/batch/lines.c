#include "cli/commands/batch/lines.h"

#include <ctype.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { READ_BYTES = 65536 };

/* Drops the lines that were taken, and the end of one that is too long. */
static void make_room(struct line_reader *reader)
{
    struct buffer *held = &reader->held;
    if (reader->start) {
        held->length -= reader->start;
        memmove(held->bytes, held->bytes + reader->start, held->length);
        reader->start = 0;
    }
    if (held->length > reader->max_line_bytes) {
        reader->is_overlong = true;
        held->length = reader->n_searched = reader->max_line_bytes;
    }
}

static bool is_readable(int fd, bool may_wait)
{
    /* A wait ends now and then, since another thread may be the one that gets Ctrl-C. */
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, may_wait ? 100 : 0) > 0;
}

static enum outcome read_more(struct line_reader *reader)
{
    make_room(reader);
    char bytes[READ_BYTES];
    ssize_t n_read = read(reader->fd, bytes, sizeof bytes);
    if (n_read < 0 && (errno == EINTR || errno == EAGAIN))
        return SUCCEEDED;
    if (n_read < 0)
        return complain(FAILED, "cannot read %s: %s", reader->name, strerror(errno));
    reader->is_at_end = !n_read;
    reader->n_bytes_read += n_read;
    buffer_append(&reader->held, bytes, (size_t)n_read);
    return reader->held.is_incomplete ? out_of_memory() : SUCCEEDED;
}

/* Any line may have a byte-order mark, where files were joined. */
static void trim(struct line *line)
{
    size_t n_skipped = bom_length(line->bytes, line->length);
    line->bytes += n_skipped;
    line->length -= n_skipped;
    for (; line->length && isspace((unsigned char)line->bytes[0]); line->length--)
        line->bytes++;
    while (line->length && isspace((unsigned char)line->bytes[line->length - 1]))
        line->length--;
}

/* False if the buffer holds no whole line. */
static bool take_line(struct line_reader *reader, struct line *line)
{
    size_t n_held = reader->held.length - reader->start;
    if (!n_held)
        return false;
    const char *bytes = reader->held.bytes + reader->start;
    const char *newline = memchr(bytes + reader->n_searched, '\n', n_held - reader->n_searched);
    reader->n_searched = n_held;
    if (!newline && !reader->is_at_end)
        return false;

    size_t length = newline ? (size_t)(newline - bytes) : n_held;
    *line = (struct line){.number = ++reader->n_lines,
                          .bytes = bytes,
                          .length = length,
                          .is_overlong = reader->is_overlong || length > reader->max_line_bytes,
                          .has_newline = newline};
    trim(line);
    reader->start += length + line->has_newline;
    reader->n_searched = 0;
    reader->is_overlong = false;
    if (newline)
        reader->n_whole_bytes = reader->n_bytes_read - (off_t)(reader->held.length - reader->start);
    return true;
}

enum outcome read_line(struct line_reader *reader, struct line *line, bool may_wait)
{
    enum outcome outcome = SUCCEEDED;
    while (!outcome && !was_interrupted()) {
        if (take_line(reader, line)) {
            if (line->length || line->is_overlong)
                return SUCCEEDED;
        } else if (!reader->is_at_end && is_readable(reader->fd, may_wait)) {
            outcome = read_more(reader);
        } else if (reader->is_at_end || !may_wait) {
            break;
        }
    }
    *line = (struct line){0};
    return outcome;
}

void line_reader_free(struct line_reader *reader)
{
    free(reader->held.bytes);
}
