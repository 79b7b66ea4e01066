#include "cli/commands/batch/input.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_LINE_MIB = 16, MAX_RUN_LINES = 256 };

/* ---- The file ---- */

/* Long runs keep neighbours that share a prefix together. They grow from single lines, so that no shard is
 * ever more than about a sixteenth ahead. Resuming depends on this rule, so it must never change. */
static bool deal_line(struct dealer *dealer)
{
    if (dealer->n_dealt == dealer->run_end) {
        int64_t length = 1 + dealer->n_dealt / (16 * (int64_t)dealer->shard.count);
        dealer->run_end += length < MAX_RUN_LINES ? length : MAX_RUN_LINES;
        dealer->n_runs++;
    }
    dealer->n_dealt++;
    return (dealer->n_runs - 1) % dealer->shard.count == dealer->shard.number - 1;
}

/* A file of another kind would otherwise fill the output with an error for each of its lines. */
static enum outcome check_first_line(const struct line *line, const char *name)
{
    const char *bytes = line->bytes;
    size_t length = line->length;
    if (begins_with(bytes, length, "\x1F\x8B"))
        return complain(FAILED, "%s is compressed; pipe it through zcat, with -i -", name);
    if (begins_with(bytes, length, "\xFF\xFE") || begins_with(bytes, length, "\xFE\xFF") ||
        memchr(bytes, 0, length < 2 ? length : 2))
        return complain(FAILED, "%s is UTF-16; save it as UTF-8", name);
    if (memmem(bytes, length, "}\r{", 3))
        return complain(FAILED, "%s ends its lines with CR alone; save it with LF or CRLF", name);
    if ((length == 1 && begins_with(bytes, length, "[")) || begins_with(bytes, length, "[{") ||
        begins_with(bytes, length, "[ {"))
        return complain(FAILED, "%s is a JSON array, not one request a line; convert it with jq -c '.[]'",
                        name);
    if (length == 1 && begins_with(bytes, length, "{"))
        return complain(FAILED, "%s is pretty-printed, not one request a line; convert it with jq -c .",
                        name);
    return SUCCEEDED;
}

struct shard_name shard_name(struct shard shard)
{
    struct shard_name name;
    snprintf(name.text, sizeof name.text, "%d/%d", shard.number, shard.count);
    return name;
}

static enum outcome next_line(struct input *input, struct line *line, bool *is_ours, bool may_wait)
{
    enum outcome outcome = read_line(&input->reader, line, may_wait);
    if (!outcome && line->number && !input->dealer.n_dealt)
        outcome = check_first_line(line, input->reader.name);
    *is_ours = !outcome && line->number && deal_line(&input->dealer);
    return outcome;
}

enum outcome input_rewind(struct input *input)
{
    struct line_reader *reader = &input->reader;
    if (lseek(reader->fd, -reader->n_bytes_read, SEEK_CUR) < 0)
        return complain(FAILED, "cannot read %s: %s", reader->name, strerror(errno));
    line_reader_free(reader);
    *reader = (struct line_reader){
        .fd = reader->fd, .name = reader->name, .max_line_bytes = reader->max_line_bytes};
    input->dealer = (struct dealer){.shard = input->dealer.shard};
    json_object_clear(input->first_lines);
    return SUCCEEDED;
}

static enum outcome count_lines(struct input *input)
{
    struct line line;
    enum outcome outcome;
    input->n_lines = 0;
    do {
        bool is_ours;
        outcome = next_line(input, &line, &is_ours, true);
        input->n_lines += is_ours;
    } while (!outcome && line.number);
    return outcome ? outcome : input_rewind(input);
}

enum outcome input_open(struct input *input, const struct settings *settings, const struct digester *digester)
{
    const char *path = settings->batch.input_path;
    bool is_standard = !strcmp(path, "-");
    *input = (struct input){.reader = {.fd = is_standard ? dup(STDIN_FILENO) : open(path, O_RDONLY),
                                       .name = is_standard ? "standard input" : path,
                                       .max_line_bytes = (size_t)MAX_LINE_MIB << 20},
                            .dealer.shard = settings->batch.shard,
                            .digester = digester,
                            .n_lines = -1};
    struct stat file;
    if (input->reader.fd < 0 || fstat(input->reader.fd, &file))
        return complain(FAILED, "cannot read %s: %s", input->reader.name, strerror(errno));
    input->first_lines = json_object();
    if (!input->first_lines)
        return out_of_memory();
    /* A folder fails its first read, and should do so before the output is made. */
    return S_ISREG(file.st_mode) || S_ISDIR(file.st_mode) ? count_lines(input) : SUCCEEDED;
}

void input_close(struct input *input)
{
    if (input->reader.fd >= 0)
        close(input->reader.fd);
    line_reader_free(&input->reader);
    json_decref(input->first_lines);
}

/* ---- Ids ---- */

char *key_of(const json_t *custom_id, int64_t line_number)
{
    char *key;
    if (json_is_string(custom_id))
        return json_dumps(custom_id, JSON_ENCODE_ANY);
    return asprintf(&key, "%" PRId64, line_number) < 0 ? NULL : key;
}

/* FNV-1a. The hash decides results, so it must never change. */
static uint64_t hash_id(const json_t *custom_id)
{
    const unsigned char *bytes = (const unsigned char *)json_string_value(custom_id);
    uint64_t hash = 0xCBF29CE484222325;
    for (size_t i = 0; i < json_string_length(custom_id); i++)
        hash = (hash ^ bytes[i]) * 0x100000001B3;
    return hash;
}

/* An id belongs to the first line that has it, in whichever shard, and whether or not that one ran. */
static void claim_id(struct input *input, struct entry *entry)
{
    json_t *id = field_of(entry->object, "custom_id");
    if (!id)
        return;
    if (!json_is_string(id)) {
        api_refuse(&entry->error, "invalid_value", "custom_id", "custom_id must be a string");
        return;
    }
    char *key = key_of(id, 0);
    const json_t *first_line = key ? json_object_get(input->first_lines, key) : NULL;
    if (first_line) {
        api_refuse(&entry->error, "duplicate_custom_id", "custom_id",
                   "line %" JSON_INTEGER_FORMAT " already has the custom_id %s",
                   json_integer_value(first_line), key);
    } else if (json_object_set_new(input->first_lines, key, json_integer(entry->line_number))) {
        api_out_of_memory(&entry->error);
    } else {
        entry->custom_id = id;
        entry->identity = hash_id(id);
    }
    free(key);
}

/* ---- Lines ---- */

static voltaic_status take_body(json_t **body, json_t *object, struct api_error *error)
{
    static const struct known_field around_body[] = {{.name = "custom_id"}, {.name = "method"},
                                                     {.name = "url"},       {.name = "body"},
                                                     {.name = "metadata"},  {0}};
    json_t *given = field_of(object, "body");
    if (given && !json_is_object(given))
        return api_refuse(error, "invalid_value", "body", "body must be an object");
    if (given && check_fields(NULL, object, around_body, NULL, error))
        return error->status;
    /* A bare line is its own body. json_copy would drop fields unnoticed if memory ran out. */
    *body = json_object();
    if (json_object_update(*body, given ? given : object)) {
        json_decref(*body);
        *body = NULL;
        return api_out_of_memory(error);
    }
    for (const struct known_field *field = around_body; !given && field->name; field++)
        json_object_del(*body, field->name);
    return VOLTAIC_OK;
}

static const char *url_implied_by(const json_t *body)
{
    if (field_of(body, "prompt"))
        return "/v1/completions";
    if (field_of(body, "messages"))
        return "/v1/chat/completions";
    if (field_of(body, "input"))
        return "/v1/embeddings";
    return field_of(body, "query") ? "/v1/rerank" : "/v1/completions";
}

static void find_request(struct entry *entry)
{
    struct api_error *error = &entry->error;
    const char *method = "POST";
    if (read_string_field(&method, entry->object, "method", error) ||
        read_string_field(&entry->url, entry->object, "url", error))
        return;
    if (strcasecmp(method, "POST") != 0)
        api_refuse(error, "invalid_value", "method", "method must be POST");
    else if (!take_body(&entry->body, entry->object, error) && !entry->url)
        entry->url = url_implied_by(entry->body);
}

enum outcome input_next(struct input *input, struct entry *entry, bool may_wait)
{
    *entry = (struct entry){.custom_id = json_null()};
    struct line line;
    enum outcome outcome = next_line(input, &line, &entry->is_ours, may_wait);
    if (outcome || !line.number)
        return outcome;
    entry->line_number = line.number;
    entry->identity = (uint64_t)input->dealer.n_dealt;
    if (line.is_overlong)
        api_refuse(&entry->error, "limit_exceeded", NULL, "the line is longer than the limit of %d MiB",
                   MAX_LINE_MIB);
    else if (!api_read_json(&entry->object, line.bytes, line.length, &entry->error))
        claim_id(input, entry);
    if (!entry->error.status && entry->is_ours)
        find_request(entry);
    entry->digest = digest_request(input->digester, entry->url, entry->body, entry->identity);
    return entry->error.status == VOLTAIC_ERROR_MEMORY ? out_of_memory() : SUCCEEDED;
}

void entry_free(struct entry *entry)
{
    json_decref(entry->body);
    json_decref(entry->object);
}
