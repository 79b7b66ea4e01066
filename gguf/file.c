/* Maps one file into memory. */
#include "gguf/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static enum status system_failure(const char *action, const char *path, struct error *err)
{
    int code = errno;
    char buffer[128];
    error_set(err, code == ENOMEM ? ERR_MEMORY : ERR_IO, "cannot %s %s: %s", action, path,
              strerror_r(code, buffer, sizeof buffer));
    return err->status;
}

static enum status map_and_parse(struct gguf *file, int descriptor, const char *path, struct error *err)
{
    struct stat facts;
    if (fstat(descriptor, &facts) != 0)
        return system_failure("examine", path, err);
    if (S_ISDIR(facts.st_mode))
        return fail(err, ERR_IO, "this is a folder; give the path of a .gguf file");
    if (!S_ISREG(facts.st_mode))
        return fail(err, ERR_IO,
                    "this is a pipe or a device, which cannot be mapped; save the GGUF to a file");

    size_t n_bytes = (size_t)facts.st_size;
    if (n_bytes == 0) /* mmap refuses these, and the parser has the better message */
        return gguf_parse(file, "", 0, err);
    void *bytes = mmap(NULL, n_bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (bytes == MAP_FAILED)
        return system_failure("map", path, err);
    if (gguf_parse(file, bytes, n_bytes, err)) {
        munmap(bytes, n_bytes);
        return err->status;
    }
    file->mapped = true;
    return STATUS_OK;
}

enum status gguf_map(struct gguf *file, const char *path, struct error *err)
{
    *file = (struct gguf){0};
    /* Without O_NONBLOCK, opening a FIFO waits for a writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (descriptor < 0)
        return system_failure("open", path, err);
    enum status status = map_and_parse(file, descriptor, path, err);
    close(descriptor);
    return status;
}

void gguf_close(struct gguf *file)
{
    for (size_t i = 0; i < file->n_later_parts; i++)
        gguf_close(&file->later_parts[i]);
    free(file->later_parts);
    if (file->mapped)
        munmap((void *)file->bytes, file->n_bytes);
    free(file->values);
    free(file->tensors);
    *file = (struct gguf){0};
}
