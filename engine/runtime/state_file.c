#include "engine/runtime/state_file.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char state_magic[8] = {'V', 'O', 'L', 'T', 'S', 'T', 'A', 'T'};

static_assert(sizeof(struct state_header) == 40, "the header is stored as it is");

#define refuse(file, ...) ((file)->failure.status ? (void)0 : error_set(&(file)->failure, __VA_ARGS__))

static void require(struct state_file *file, bool succeeded, const char *action)
{
    if (succeeded || file->failure.status)
        return;
    file->cause = errno;
    char buffer[128];
    error_set(&file->failure, file->cause == ENOMEM ? ERR_MEMORY : ERR_IO, "cannot %s the state file: %s",
              action, strerror_r(file->cause, buffer, sizeof buffer));
}

/* ---- Reading ---- */

void state_file_read(struct state_file *file, void *bytes, size_t n_bytes)
{
    if (file->failure.status || fread(bytes, 1, n_bytes, file->stream) == n_bytes)
        return;
    require(file, !ferror(file->stream), "read");
    refuse(file, ERR_FORMAT, "the state file was cut short while it was being read");
}

/* Reads as much of a header as there is. Returns the file's size. */
static uint64_t read_header(struct state_file *file)
{
    struct stat facts;
    require(file, stat(file->path, &facts) == 0, "open");
    if (!file->failure.status && !S_ISREG(facts.st_mode))
        refuse(file, ERR_IO, "this is a folder, a pipe or a device, and no state file");
    if (file->failure.status)
        return 0;
    file->stream = fopen(file->path, "rbe");
    require(file, file->stream && fstat(fileno(file->stream), &facts) == 0, "open");
    if (file->failure.status)
        return 0;
    size_t n_bytes = facts.st_size;
    state_file_read(file, &file->header, n_bytes < sizeof file->header ? n_bytes : sizeof file->header);
    if (memcmp(file->header.magic, state_magic,
               n_bytes < sizeof state_magic ? n_bytes : sizeof state_magic) != 0)
        refuse(file, ERR_FORMAT, "this is not a state file of voltaic's, and is left as it is");
    return n_bytes;
}

static void check_sum(struct state_file *file)
{
    char buffer[1 << 14];
    XXH3_64bits_reset(&file->hash);
    XXH3_64bits_update(&file->hash, &file->header, sizeof file->header);
    for (uint64_t left = file->header.file_bytes - state_file_bytes(0); left && !file->failure.status;) {
        size_t n_bytes = left < sizeof buffer ? left : sizeof buffer;
        state_file_read(file, buffer, n_bytes);
        XXH3_64bits_update(&file->hash, buffer, n_bytes);
        left -= n_bytes;
    }
    uint64_t stored = 0;
    state_file_read(file, &stored, sizeof stored);
    if (stored != XXH3_64bits_digest(&file->hash))
        refuse(file, ERR_FORMAT, "the state file is damaged: its checksum is wrong");
    require(file, fseek(file->stream, sizeof file->header, SEEK_SET) == 0, "read");
}

void state_file_open(struct state_file *file, const char *path)
{
    *file = (struct state_file){.path = path};
    uint64_t n_bytes = read_header(file);
    if (n_bytes < state_file_bytes(0))
        refuse(file, ERR_FORMAT, "the state file is incomplete: it has only %" PRIu64 " bytes", n_bytes);
    if (file->header.version < STATE_UNSPREAD || file->header.version > STATE_WITH_MTP)
        refuse(file, ERR_UNSUPPORTED,
               "the state file has version %u, and this voltaic knows only %d to %d; use a later one",
               file->header.version, STATE_UNSPREAD, STATE_WITH_MTP);
    if (n_bytes != file->header.file_bytes)
        refuse(file, ERR_FORMAT, "the state file is %s: it has %" PRIu64 " bytes instead of %" PRIu64,
               n_bytes < file->header.file_bytes ? "incomplete" : "damaged", n_bytes,
               file->header.file_bytes);
    if (!file->failure.status)
        check_sum(file);
}

/* ---- Writing ---- */

void state_file_write(struct state_file *file, const void *bytes, size_t n_bytes)
{
    if (file->failure.status)
        return;
    XXH3_64bits_update(&file->hash, bytes, n_bytes);
    require(file, fwrite(bytes, 1, n_bytes, file->stream) == n_bytes, "write");
}

/* A symbolic link stays, and what it leads to is replaced. */
static void find_target(struct state_file *file)
{
    bool exists = access(file->path, F_OK) == 0;
    if (exists)
        read_header(file);
    if (file->stream)
        fclose(file->stream);
    file->stream = NULL;
    file->target = exists ? realpath(file->path, NULL) : strdup(file->path);
    require(file, file->target, "write");
}

static void open_draft(struct state_file *file)
{
    char *draft = NULL;
    int descriptor = -1;
    if (asprintf(&draft, "%s.XXXXXX", file->target) < 0)
        draft = NULL;
    else
        descriptor = mkostemp(draft, O_CLOEXEC);
    if (descriptor >= 0)
        file->stream = fdopen(descriptor, "wb");
    require(file, file->stream, "write");
    if (descriptor < 0)
        free(draft);
    else
        file->draft = draft;
    if (descriptor >= 0 && !file->stream)
        close(descriptor);
}

void state_file_create(struct state_file *file, const char *path, struct state_header header)
{
    *file = (struct state_file){.path = path};
    find_target(file);
    if (!file->failure.status)
        open_draft(file);
    memcpy(header.magic, state_magic, sizeof state_magic);
    file->header = header;
    XXH3_64bits_reset(&file->hash);
    state_file_write(file, &header, sizeof header);
}

enum status state_file_close(struct state_file *file, struct error *err)
{
    if (file->draft) {
        state_file_write(file, &(uint64_t){XXH3_64bits_digest(&file->hash)}, sizeof(uint64_t));
        if (!file->failure.status)
            require(file,
                    !fflush(file->stream) && !fsync(fileno(file->stream)) &&
                        !rename(file->draft, file->target),
                    "write");
        if (file->failure.status)
            unlink(file->draft);
    }
    if (file->stream)
        fclose(file->stream);
    free(file->draft);
    free(file->target);
    if (!file->failure.status)
        return STATUS_OK;
    *err = file->failure;
    blame_file(file->path, err);
    errno = file->cause;
    return err->status;
}
