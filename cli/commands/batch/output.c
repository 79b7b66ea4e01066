#include "cli/commands/batch/output.h"
#include "cli/common/files.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define ID_PREFIX "batch_req_"

static enum outcome cannot_write(const struct output *output)
{
    return complain(FAILED, "cannot write to %s: %s", output->name, strerror(errno));
}

/* ---- Writing ---- */

static enum outcome append(struct output *output, const char *bytes, size_t n_bytes)
{
    for (size_t n_written = 0; n_written < n_bytes;) {
        ssize_t n_more = write(output->fd, bytes + n_written, n_bytes - n_written);
        if (n_more < (ssize_t)(n_bytes - n_written) && was_interrupted()) /* the reader has stalled */
            return INTERRUPTED;
        if (n_more < 0) {
            cannot_write(output);
            if (output->is_resumable && !ftruncate(output->fd, output->n_bytes))
                say("the lines written so far are whole; the same command goes on from them");
            return FAILED;
        }
        n_written += (size_t)n_more;
    }
    output->n_bytes += (off_t)n_bytes;
    return SUCCEEDED;
}

/* Mending waits for the first write, so that a batch that is refused changes nothing. */
static enum outcome mend_last_line(struct output *output)
{
    if (output->is_torn && ftruncate(output->fd, output->n_bytes))
        return cannot_write(output);
    enum outcome outcome = output->lacks_newline ? append(output, "\n", 1) : SUCCEEDED;
    output->is_torn = output->lacks_newline = false;
    return outcome;
}

enum outcome output_write(struct output *output, const struct entry *entry, json_t *body)
{
    char id[32];
    snprintf(id, sizeof id, ID_PREFIX "%016" PRIx64, entry->identity);
    json_t *response =
        body ? json_pack("{s:i, s:s, s:O}", "status_code", 200, "request_id", id, "body", body) : json_null();
    json_t *error =
        body ? json_null()
             : with_field(openai_error_object(&entry->error), "line", json_integer(entry->line_number));
    struct shard shard = output->earlier.shard;
    json_t *record =
        json_pack("{s:s, s:O, s:I, s:o, s:o, s:o, s:s*}", "id", id, "custom_id", entry->custom_id, "line",
                  (json_int_t)entry->line_number, "response", response, "error", error, "digest",
                  digest_to_json(entry->digest), "shard", shard.count > 1 ? shard_name(shard).text : NULL);
    char *text = json_dumps(record, API_JSON_FORMAT);
    json_decref(record);
    if (!text)
        return out_of_memory();
    size_t length = strlen(text);
    text[length] = '\n';
    enum outcome outcome = mend_last_line(output);
    if (!outcome)
        outcome = append(output, text, length + 1);
    free(text);
    return outcome;
}

/* ---- Resuming ---- */

static bool is_record(const json_t *object)
{
    const json_t *id = json_object_get(object, "custom_id");
    return (json_is_object(json_object_get(object, "response")) ||
            json_is_object(json_object_get(object, "error"))) &&
           (json_is_string(id) || (json_is_null(id) && json_is_integer(json_object_get(object, "line"))));
}

/* With no record before it, only its start can tell a torn line from someone's one-line file. */
static bool is_torn(const struct output *output, const struct line *line)
{
    static const char start[] = "{\"id\":\"" ID_PREFIX;
    size_t n_compared = line->length < strlen(start) ? line->length : strlen(start);
    return !line->has_newline && (output->earlier.n_records || !memcmp(line->bytes, start, n_compared));
}

static enum outcome read_record(struct output *output, const struct line *line)
{
    json_t *object;
    struct api_error error;
    enum outcome outcome = SUCCEEDED;
    if (api_read_json(&object, line->bytes, line->length, &error) == VOLTAIC_ERROR_MEMORY) {
        outcome = out_of_memory();
    } else if (is_record(object)) {
        outcome = earlier_add(&output->earlier, object, line->number);
        output->lacks_newline = !line->has_newline;
    } else if (object || !is_torn(output, line)) {
        outcome =
            complain(FAILED, "line %" PRId64 " of %s is not batch output; remove it, or name another file",
                     line->number, output->name);
    }
    json_decref(object);
    return outcome;
}

static enum outcome resume(struct output *output)
{
    struct line_reader reader = {.fd = output->fd, .name = output->name, .max_line_bytes = SIZE_MAX};
    struct line line;
    enum outcome outcome = read_line(&reader, &line, true);
    while (!outcome && line.number) {
        outcome = read_record(output, &line);
        if (!outcome)
            outcome = read_line(&reader, &line, true);
    }
    line_reader_free(&reader);
    output->n_bytes = output->lacks_newline ? reader.n_bytes_read : reader.n_whole_bytes;
    output->is_torn = output->n_bytes < reader.n_bytes_read;
    if (!outcome && output->earlier.n_unchecked)
        say("warning: the results in %s that have no digest (%" PRId64
            ") could not be checked, and are matched by their ids alone",
            output->name, output->earlier.n_unchecked);
    return outcome;
}

/* ---- Taking out errors ---- */

/* The index of the first obsolete record from `start` on, or else the number of records. */
static size_t next_obsolete(const struct earlier *earlier, size_t start)
{
    while (start < earlier->n_records && !earlier->records[start].is_obsolete)
        start++;
    return start;
}

static bool copy_kept_lines(FILE *to, FILE *from, const struct earlier *earlier)
{
    char *line = NULL;
    size_t capacity = 0, next = next_obsolete(earlier, 0);
    ssize_t length;
    for (int64_t place = 1; (length = getline(&line, &capacity, from)) > 0; place++)
        if (next < earlier->n_records && earlier->records[next].place == place)
            next = next_obsolete(earlier, next + 1);
        else if (fwrite(line, 1, (size_t)length, to) != (size_t)length)
            break;
    free(line);
    return length < 0 && feof(from) && !fflush(to) && !fsync(fileno(to));
}

/* A whole copy takes the file's place, so that neither a crash nor a full disk costs a record. */
static enum outcome drop_obsolete(const struct output *output)
{
    char target[PATH_MAX], draft[PATH_MAX + 8];
    struct stat file;
    errno = ESTALE; /* for a name that has come to mean another file */
    bool is_in_place =
        realpath(output->name, target) && !stat(target, &file) && is_open_as(&file, output->fd);
    FILE *from = is_in_place ? fopen(target, "r") : NULL;
    int fd = from && sprintf(draft, "%s.XXXXXX", target) ? mkstemp(draft) : -1;
    FILE *to = fd < 0 ? NULL : fdopen(fd, "w");
    enum outcome outcome = SUCCEEDED;
    if (!to || fchmod(fd, file.st_mode) || !copy_kept_lines(to, from, &output->earlier) ||
        rename(draft, target))
        outcome = complain(FAILED,
                           "cannot write a copy of %s without its old errors: %s; no record is lost, and "
                           "the same command tries again",
                           output->name, strerror(errno));
    if (outcome && fd >= 0)
        unlink(draft);
    if (to)
        fclose(to);
    if (from)
        fclose(from);
    return outcome;
}

/* ---- The file ---- */

static enum outcome lock(const struct output *output)
{
    bool is_locked = !flock(output->fd, LOCK_EX | LOCK_NB);
    /* A batch that ended just now may have put a copy in the file's place. */
    struct stat file;
    if (is_locked && !stat(output->name, &file) && is_open_as(&file, output->fd))
        return SUCCEEDED;
    if (is_locked || errno == EWOULDBLOCK)
        return complain(FAILED, "another job is writing to %s; give each job or shard its own output",
                        output->name);
    say("warning: cannot lock %s: %s; start no other job on it", output->name, strerror(errno));
    return SUCCEEDED;
}

enum outcome output_check_room(const struct output *output)
{
    /* Neither call changes the contents. Not every file system can set a block aside. */
    if (write(output->fd, "", 0) < 0)
        return cannot_write(output);
    if (output->is_resumable && fallocate(output->fd, FALLOC_FL_KEEP_SIZE, output->n_bytes, 4096) &&
        (errno == ENOSPC || errno == EDQUOT))
        return cannot_write(output);
    return SUCCEEDED;
}

enum outcome output_open(struct output *output, const struct settings *settings, uint64_t model_digest)
{
    const char *path = settings->batch.output_path;
    bool is_standard = !strcmp(path, "-");
    *output =
        (struct output){.fd = -1,
                        .name = is_standard ? "standard output" : path,
                        .earlier = {.name = path, .shard = settings->batch.shard, .model = model_digest}};
    const char *use = other_use_of(is_standard ? "/dev/stdout" : path, FILE_OUTPUT, settings);
    if (use)
        return complain(FAILED, "the output would overwrite %s%s%s", use, is_standard ? "" : " ",
                        is_standard ? "" : path);

    struct stat file;
    output->is_resumable = !is_standard && (stat(path, &file) || S_ISREG(file.st_mode));
    int mode = output->is_resumable ? O_RDWR | O_CREAT | O_APPEND : O_WRONLY;
    output->fd = is_standard ? dup(STDOUT_FILENO) : open(path, mode, 0666);
    if (output->fd < 0)
        return cannot_write(output);
    if (!output->is_resumable)
        return SUCCEEDED;
    enum outcome outcome = lock(output);
    return outcome ? outcome : resume(output);
}

enum outcome output_close(struct output *output, enum outcome outcome)
{
    if (!outcome)
        outcome = mend_last_line(output);
    /* A network file system may report a full disk only now. */
    if (output->fd >= 0 && output->is_resumable && fsync(output->fd) && !outcome)
        outcome = cannot_write(output);
    if (!outcome && next_obsolete(&output->earlier, 0) < output->earlier.n_records)
        outcome = drop_obsolete(output);
    if (output->fd >= 0)
        close(output->fd);
    earlier_free(&output->earlier);
    return outcome;
}
