#include "cli/commands/batch/earlier.h"
#include "cli/commands/batch/progress.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define RESHARDING                                                                                           \
    "keep --shard and the order of the lines, or join the shards' outputs and finish without --shard"

/* ---- Reading them ---- */

static enum outcome check_origin(const struct earlier *earlier, const struct record *record,
                                 const char *shard)
{
    if (!record->is_error && record->has_digest && record->digest.model != earlier->model)
        return complain(
            FAILED,
            "line %" PRId64
            " of %s was made by another model, or with other adapters; give those, or name another output",
            record->place, earlier->name);
    /* A batch without shards does every line once, whatever its output was joined from. */
    if (shard && earlier->shard.count > 1 && strcmp(shard, shard_name(earlier->shard).text) != 0)
        return complain(FAILED, "line %" PRId64 " of %s was made with --shard %.24s; " RESHARDING,
                        record->place, earlier->name, shard);
    return SUCCEEDED;
}

/* Makes the last record the one that counts for its line, unless it is an error and the line has a result. */
static enum outcome index_last(struct earlier *earlier, const char *key)
{
    size_t last = earlier->n_records - 1;
    struct record *record = &earlier->records[last];
    const json_t *found = json_object_get(earlier->indices, key);
    struct record *other = found ? &earlier->records[json_integer_value(found)] : NULL;
    if (other && other->is_error) {
        other->is_obsolete = true;
    } else if (other && record->is_error) {
        record->is_obsolete = true;
        return SUCCEEDED;
    } else if (other) {
        record->twin = 1 + (size_t)json_integer_value(found);
    }
    earlier->n_results += !record->is_error && !record->twin;
    return json_object_set_new(earlier->indices, key, json_integer((json_int_t)last)) ? out_of_memory()
                                                                                      : SUCCEEDED;
}

static enum outcome make_room(struct earlier *earlier)
{
    if (earlier->n_records < earlier->capacity)
        return SUCCEEDED;
    size_t capacity = 2 * earlier->capacity + 64;
    struct record *grown = reallocarray(earlier->records, capacity, sizeof *grown);
    if (!grown)
        return out_of_memory();
    earlier->records = grown;
    earlier->capacity = capacity;
    if (!earlier->indices)
        earlier->indices = json_object();
    return earlier->indices ? SUCCEEDED : out_of_memory();
}

enum outcome earlier_add(struct earlier *earlier, const json_t *object, int64_t place)
{
    const json_t *id = json_object_get(object, "custom_id"), *error = json_object_get(object, "error"),
                 *digest = json_object_get(object, "digest");
    struct record record = {
        .place = place,
        .line_number = json_is_null(id) ? json_integer_value(json_object_get(object, "line")) : 0,
        .digest = digest_from_json(digest),
        .message_hash = hash_json(json_object_get(error, "message")),
        .n_cut_replies = count_cut_replies(json_object_get(json_object_get(object, "response"), "body")),
        .is_error = json_is_object(error),
        .has_digest = json_is_string(digest)};
    if (check_origin(earlier, &record, json_string_value(json_object_get(object, "shard"))) ||
        make_room(earlier))
        return FAILED;
    earlier->records[earlier->n_records++] = record;
    earlier->n_unchecked += !record.has_digest && !record.is_error;

    char *key = key_of(id, record.line_number);
    enum outcome outcome = key ? index_last(earlier, key) : out_of_memory();
    free(key);
    return outcome;
}

void earlier_free(struct earlier *earlier)
{
    free(earlier->records);
    json_decref(earlier->indices);
}

/* ---- Matching them with the input ---- */

static enum outcome refuse_line(const struct earlier *earlier, const struct record *record,
                                int64_t line_number)
{
    return complain(FAILED,
                    "line %" PRId64 " of the input is not the request that line %" PRId64
                    " of %s answers%s; restore the input, remove that record, or name another output",
                    line_number, record->place, earlier->name,
                    record->line_number ? " (with no custom_id, a line is known by its number)" : "");
}

static enum outcome check_result(const struct earlier *earlier, const struct record *record,
                                 const struct entry *entry)
{
    if (record->is_error || !record->has_digest)
        return SUCCEEDED;
    if (record->digest.request != entry->digest.request)
        return refuse_line(earlier, record, entry->line_number);
    if (record->digest.flags != entry->digest.flags)
        return complain(FAILED,
                        "line %" PRId64
                        " of %s was made with other flags for generation, constraints, the template, "
                        "special tokens, pooling or the cache's types; give the same, or name another output",
                        record->place, earlier->name);
    return SUCCEEDED;
}

enum outcome earlier_claim(struct earlier *earlier, const struct entry *entry, struct record **record)
{
    char *key = key_of(entry->custom_id, entry->line_number);
    if (!key)
        return out_of_memory();
    const json_t *found = json_object_get(earlier->indices, key);
    free(key);
    *record = found ? &earlier->records[json_integer_value(found)] : NULL;
    if (*record && !entry->is_ours)
        return complain(FAILED,
                        "line %" PRId64 " of %s is for a line that shard %s does not run; " RESHARDING,
                        (*record)->place, earlier->name, shard_name(earlier->shard).text);
    for (struct record *each = *record; each; each = each->twin ? &earlier->records[each->twin - 1] : NULL) {
        if (check_result(earlier, each, entry))
            return FAILED;
        each->is_claimed = true;
        each->is_obsolete |= each != *record && each->has_digest && (*record)->has_digest;
    }
    return SUCCEEDED;
}

enum outcome earlier_conclude(struct earlier *earlier, int64_t n_lines)
{
    int64_t n_strays = 0;
    for (size_t i = 0; i < earlier->n_records; i++) {
        struct record *record = &earlier->records[i];
        if (record->is_claimed)
            continue;
        /* An id still says what its record is for, but a number now points at something else. */
        if (record->is_error)
            record->is_obsolete |= record->line_number != 0;
        else if (record->has_digest && record->line_number && record->line_number <= n_lines)
            return refuse_line(earlier, record, record->line_number);
        n_strays += !record->is_obsolete;
        earlier->n_results -= !record->is_error && !record->twin;
    }
    if (n_strays)
        say("warning: %s keeps %" PRId64 " record%s of lines that are not in the input", earlier->name,
            n_strays, n_strays == 1 ? "" : "s");
    return SUCCEEDED;
}

bool error_stands(const struct record *record, const struct entry *entry, const struct digester *digester)
{
    if (!entry->error.status) {
        struct digest digest = digest_with_room(digester, entry->digest);
        return !memcmp(&record->digest, &digest, sizeof digest);
    }
    json_t *error = openai_error_object(&entry->error);
    bool is_same = error && hash_json(json_object_get(error, "message")) == record->message_hash;
    json_decref(error);
    return is_same;
}
