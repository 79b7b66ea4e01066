#include "engine/model/reader.h"

#include <inttypes.h>
#include <stdio.h>

const struct gguf_value *find_key(struct reader *reader, const char *name, bool required)
{
    snprintf(reader->key, sizeof reader->key, "%.*s.%s", GGUF_PRINT(reader->prefix), name);
    const struct gguf_value *value = gguf_find_value(reader->file, reader->key);
    if (!value && required)
        refuse(reader, ERR_FORMAT, "the key %s is missing", reader->key);
    if (value)
        reader->is_read[value - reader->file->values] = true;
    return reader->failure.status ? NULL : value;
}

const char *either_key(struct reader *reader, const char *name, const char *other_name)
{
    find_key(reader, other_name, false); /* counts as read, even if it yields */
    return find_key(reader, name, false) ? name : other_name;
}

/* Some files give a number for each layer, with 0 where it does not apply. */
int32_t read_count(struct reader *reader, const char *name, int32_t absent, int32_t min, int32_t max)
{
    const struct gguf_value *value = find_key(reader, name, absent == REQUIRED);
    int64_t count = value ? 0 : absent;
    bool picks = value && value->is_array && reader->layer;
    size_t end = picks ? (size_t)reader->layer : value ? value->count : 0;
    if (picks && end > value->count)
        refuse(reader, ERR_FORMAT, "%s has no number for layer %zu", reader->key, end - 1);
    for (size_t i = picks ? end - 1 : 0; i < end && !reader->failure.status; i++) {
        int64_t element = 0;
        if (!gguf_integer_at(value, i, &element))
            refuse(reader, ERR_FORMAT, "%s is not a whole number", reader->key);
        if (element && count && element != count)
            refuse(reader, ERR_UNSUPPORTED, "%s differs between layers, which is not supported", reader->key);
        count = element ? element : count;
    }
    if (count < min || count > max)
        refuse(reader, count < min ? ERR_FORMAT : ERR_LIMIT, "%s is %" PRId64 ", but must be from %d to %d",
               reader->key, count, min, max);
    return reader->failure.status ? 0 : (int32_t)count;
}

double read_real(struct reader *reader, const char *name, double absent, double min, double max)
{
    double real = absent;
    if (find_key(reader, name, absent == REQUIRED))
        gguf_get_real(reader->file, reader->key, &real, &reader->failure);
    if (!(real >= min && real <= max))
        refuse(reader, ERR_FORMAT, "%s is %g, but must be from %g to %g", reader->key, real, min, max);
    return reader->failure.status ? 0 : real;
}
