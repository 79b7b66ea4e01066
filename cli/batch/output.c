#include "cli/batch/output.h"
#include "cli/files.h"
#include "cli/interrupt.h"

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

static json_t *error_of(const struct entry *entry)
{
    json_t *error = api_error_object(&entry->error);
    if (!json_object_set_new(error, "line", json_integer(entry->line_number)))
        return error;
    json_decref(error);
    return NULL;
}

enum outcome output_write(struct output *output, const struct entry *entry, json_t *body)
{
    char id[32];
    snprintf(id, sizeof id, ID_PREFIX "%016" PRIx64, entry->identity);
    json_t *response =
        body ? json_pack("{s:i, s:s, s:O}", "status_code", 200, "request_id", id, "body", body) : json_null();
    json_t *record = json_pack("{s:s, s:O, s:I, s:o, s:o}", "id", id, "custom_id", entry->custom_id, "line",
                               (json_int_t)entry->line_number, "response", response, "error",
                               body ? json_null() : error_of(entry));
    char *text = json_dumps(record, API_JSON_FORMAT);
    json_decref(record);
    if (!text)
        return out_of_memory();
    size_t length = strlen(text);
    text[length] = '\n';
    enum outcome outcome = append(output, text, length + 1);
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

static enum outcome remember(struct output *output, const json_t *record)
{
    char *key =
        key_of(json_object_get(record, "custom_id"), json_integer_value(json_object_get(record, "line")));
    bool is_error = json_is_object(json_object_get(record, "error"));
    int status = json_object_set_new(output->earlier, key, json_boolean(!is_error));
    free(key);
    return status ? out_of_memory() : SUCCEEDED;
}

/* With no record before it, only its start can tell a torn line from someone's one-line file. */
static bool is_torn(const struct output *output, const struct line *line)
{
    static const char start[] = "{\"id\":\"" ID_PREFIX;
    size_t n_compared = line->length < strlen(start) ? line->length : strlen(start);
    return !line->has_newline &&
           (json_object_size(output->earlier) || !memcmp(line->bytes, start, n_compared));
}

/* `lacks_newline` is for a whole record whose newline was lost. */
static enum outcome read_record(struct output *output, const struct line *line, bool *lacks_newline)
{
    json_t *object;
    struct api_error error;
    enum outcome outcome = SUCCEEDED;
    if (api_read_json(&object, line->bytes, line->length, &error) == VOLTAIC_ERROR_MEMORY) {
        outcome = out_of_memory();
    } else if (is_record(object)) {
        outcome = remember(output, object);
        *lacks_newline = !line->has_newline;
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
    bool lacks_newline = false;
    enum outcome outcome = read_line(&reader, &line, true);
    while (!outcome && line.number) {
        outcome = read_record(output, &line, &lacks_newline);
        if (!outcome)
            outcome = read_line(&reader, &line, true);
    }
    line_reader_free(&reader);
    if (outcome)
        return outcome;

    output->n_bytes = lacks_newline ? reader.n_bytes_read : reader.n_whole_bytes;
    if (output->n_bytes < reader.n_bytes_read && ftruncate(output->fd, output->n_bytes))
        return cannot_write(output);
    return lacks_newline ? append(output, "\n", 1) : SUCCEEDED;
}

enum outcome output_find(const struct output *output, const struct entry *entry, enum earlier_result *result)
{
    char *key = key_of(entry->custom_id, entry->line_number);
    if (!key)
        return out_of_memory();
    const json_t *found = json_object_get(output->earlier, key);
    *result = !found ? NOT_RUN : json_is_true(found) ? ANSWERED : REFUSED;
    free(key);
    return SUCCEEDED;
}

/* ---- The file ---- */

static enum outcome lock(const struct output *output)
{
    if (!flock(output->fd, LOCK_EX | LOCK_NB))
        return SUCCEEDED;
    if (errno == EWOULDBLOCK)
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

enum outcome output_open(struct output *output, const struct settings *settings)
{
    const char *path = settings->batch.output_path;
    bool is_standard = !strcmp(path, "-");
    *output =
        (struct output){.fd = -1, .name = is_standard ? "standard output" : path, .earlier = json_object()};
    if (!output->earlier)
        return out_of_memory();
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
    json_decref(output->earlier);
    if (output->fd < 0)
        return outcome;
    /* A network file system may report a full disk only now. */
    if (output->is_resumable && fsync(output->fd) && !outcome)
        outcome = cannot_write(output);
    close(output->fd);
    return outcome;
}
