/* Reads one file. A mapping would follow the file as it is overwritten, and fault once it is cut short. So
 * the head is copied, and each later read checks that the file is still the one that was opened. */
#include "gguf/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FIRST_HEAD_BYTES = 1 << 20 };

struct gguf_source {
    int descriptor;
    struct stat facts; /* when it was opened */
    uint8_t *head;
    char path[];
};

static enum status system_failure(const char *action, const char *what, struct error *err)
{
    int code = errno;
    char buffer[128];
    error_set(err, code == ENOMEM ? ERR_MEMORY : ERR_IO, "cannot %s %s: %s", action, what,
              strerror_r(code, buffer, sizeof buffer));
    return err->status;
}

static enum status report_change(struct error *err)
{
    errno = 0; /* the system has no reason to give for a change */
    return fail(err, ERR_IO, "the model file has changed since it was opened; start again to use it");
}

static enum status read_unchecked(uint8_t *bytes, const struct gguf_source *source, size_t offset,
                                  size_t n_bytes, struct error *err)
{
    size_t n_done = 0;
    for (ssize_t n_read = 1; n_done < n_bytes && n_read; n_done += n_read > 0 ? n_read : 0) {
        n_read = pread(source->descriptor, bytes + n_done, n_bytes - n_done, (off_t)(offset + n_done));
        if (n_read < 0 && errno != EINTR)
            return system_failure("read", "the file", err);
    }
    return n_done < n_bytes ? report_change(err) : STATUS_OK;
}

/* A write sets the time before it changes any byte, so this comes after the reads. */
static enum status check_unchanged(const struct gguf_source *source, struct error *err)
{
    struct stat now;
    if (fstat(source->descriptor, &now) != 0)
        return system_failure("examine", "the file", err);
    const struct stat *then = &source->facts;
    if (now.st_size != then->st_size || now.st_mtim.tv_sec != then->st_mtim.tv_sec ||
        now.st_mtim.tv_nsec != then->st_mtim.tv_nsec)
        return report_change(err);
    return STATUS_OK;
}

static enum status read_source(uint8_t *bytes, const struct gguf_source *source, size_t offset,
                               size_t n_bytes, struct error *err)
{
    return read_unchecked(bytes, source, offset, n_bytes, err) ? err->status : check_unchanged(source, err);
}

/* All rows are asked for before the first is awaited, so that a disk works on many at once, and reads nothing
 * beside them. */
enum status gguf_gather(void *bytes, const struct gguf_tensor *tensor, const uint64_t *rows, size_t n_rows,
                        size_t row_bytes, struct error *err)
{
    const struct gguf_source *source = tensor->source;
    for (size_t i = 0; i < n_rows; i++)
        posix_fadvise(source->descriptor, (off_t)(tensor->offset + rows[i] * row_bytes), (off_t)row_bytes,
                      POSIX_FADV_WILLNEED);
    enum status status = STATUS_OK;
    for (size_t i = 0; i < n_rows && !status; i++)
        status = read_unchecked((uint8_t *)bytes + i * row_bytes, source,
                                tensor->offset + rows[i] * row_bytes, row_bytes, err);
    return status || check_unchanged(source, err) ? blame_file(source->path, err) : STATUS_OK;
}

enum status gguf_read(void *bytes, const struct gguf_tensor *tensor, size_t offset, size_t n_bytes,
                      struct error *err)
{
    return read_source(bytes, tensor->source, tensor->offset + offset, n_bytes, err);
}

/* Only parsing finds where the head ends, so twice as much is read until that is enough. */
static enum status read_head(struct gguf *file, struct gguf_source *source, struct error *err)
{
    if (fstat(source->descriptor, &source->facts) != 0)
        return system_failure("examine", "the file", err);
    if (S_ISDIR(source->facts.st_mode))
        return fail(err, ERR_IO, "this is a folder; give the path of a .gguf file");
    if (!S_ISREG(source->facts.st_mode))
        return fail(err, ERR_IO, "this is a pipe or a device; save the GGUF to a file");

    size_t n_bytes = (size_t)source->facts.st_size;
    for (size_t n_head = FIRST_HEAD_BYTES;; n_head *= 2) {
        n_head = n_head < n_bytes ? n_head : n_bytes;
        free(source->head);
        source->head = malloc(n_head + 1);
        if (!source->head)
            return fail(err, ERR_MEMORY, "out of memory for %zu bytes of metadata", n_head);
        if (read_source(source->head, source, 0, n_head, err))
            return err->status;
        bool needs_more = false;
        enum status status = gguf_parse_head(file, source->head, n_head, n_bytes, &needs_more, err);
        if (!needs_more)
            return status;
    }
}

enum status gguf_open_part(struct gguf *file, const char *path, struct error *err)
{
    *file = (struct gguf){0};
    struct gguf_source *source = calloc(1, sizeof *source + strlen(path) + 1);
    /* Without O_NONBLOCK, opening a FIFO waits for a writer. */
    int descriptor = source ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY) : -1;
    if (descriptor < 0) {
        system_failure("open", path, err);
        free(source);
        return err->status;
    }
    source->descriptor = descriptor;
    memcpy(source->path, path, strlen(path) + 1);
    enum status status = read_head(file, source, err);
    file->source = source;
    for (size_t i = 0; i < file->n_tensors; i++)
        file->tensors[i].source = source;
    if (status)
        gguf_close(file);
    return status ? blame_file(path, err) : STATUS_OK;
}

void gguf_close(struct gguf *file)
{
    for (size_t i = 0; i < file->n_later_parts; i++)
        gguf_close(&file->later_parts[i]);
    free(file->later_parts);
    if (file->source) {
        close(file->source->descriptor);
        free(file->source->head);
    }
    free(file->source);
    free(file->values);
    free(file->tensors);
    *file = (struct gguf){0};
}
