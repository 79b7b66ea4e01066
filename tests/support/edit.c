#include "tests/support/edit.h"
#include "gguf/lookup.h"
#include "tests/support/reciter.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ALIGNMENT = 32 };

static struct gguf_string string_of(const char *text)
{
    return (struct gguf_string){text, strlen(text)};
}

struct edit *edit_file(const char *path)
{
    struct edit *edit = temporary(sizeof *edit);
    int descriptor = open(path, O_RDONLY);
    edit->n_original_bytes = lseek(descriptor, 0, SEEK_END);
    edit->original = mmap(NULL, edit->n_original_bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
    assert_true(edit->original != MAP_FAILED);
    close(descriptor);

    struct gguf file;
    struct error err;
    assert_int_equal(gguf_parse(&file, edit->original, edit->n_original_bytes, &err), STATUS_OK);
    assert_true(file.n_values <= COUNT(edit->values) && file.n_tensors <= COUNT(edit->tensors));
    edit->n_values = file.n_values;
    memcpy(edit->values, file.values, edit->n_values * sizeof *edit->values);
    for (const struct gguf_tensor *t = file.tensors; t < file.tensors + file.n_tensors; t++) {
        struct tensor *tensor = &edit->tensors[edit->n_tensors++];
        *tensor =
            (struct tensor){t->name, t->type, t->rank, {0}, edit->original + t->offset, .bytes = t->bytes};
        memcpy(tensor->shape, t->shape, sizeof t->shape);
    }
    gguf_close(&file);
    return edit;
}

struct edit *edit_fixture(const char *name)
{
    return edit_file(fixture_path(name, ".gguf"));
}

void abandon_edit(struct edit *edit)
{
    munmap((void *)edit->original, edit->n_original_bytes);
}

/* ---- Keys ---- */

static struct gguf_value *set_value(struct edit *edit, const char *key, enum gguf_kind kind, const void *data,
                                    size_t n_bytes)
{
    size_t i = 0;
    while (i < edit->n_values && !gguf_string_is(edit->values[i].key, key))
        i++;
    assert_true(i < COUNT(edit->values));
    edit->n_values += i == edit->n_values;
    edit->values[i] =
        (struct gguf_value){string_of(key), kind, false, 1, memcpy(temporary(n_bytes), data, n_bytes)};
    return &edit->values[i];
}

void set_integer(struct edit *edit, const char *key, int64_t integer)
{
    set_value(edit, key, GGUF_I64, &integer, sizeof integer);
}

static void set_array(struct edit *edit, const char *key, enum gguf_kind kind, const void *data, size_t count)
{
    struct gguf_value *value = set_value(edit, key, kind, data, count * gguf_kind_bytes(kind));
    value->is_array = true;
    value->count = count;
}

void set_integers(struct edit *edit, const char *key, const int32_t *integers, size_t count)
{
    set_array(edit, key, GGUF_I32, integers, count);
}

void set_long_integers(struct edit *edit, const char *key, const uint64_t *integers, size_t count)
{
    set_array(edit, key, GGUF_U64, integers, count);
}

void set_flag(struct edit *edit, const char *key, bool flag)
{
    set_value(edit, key, GGUF_BOOL, &flag, sizeof flag);
}

void set_real(struct edit *edit, const char *key, float real)
{
    set_value(edit, key, GGUF_F32, &real, sizeof real);
}

void set_string(struct edit *edit, const char *key, const char *text)
{
    struct {
        uint64_t length;
        char bytes[128];
    } string = {0};
    string.length = snprintf(string.bytes, sizeof string.bytes, "%s", text);
    set_value(edit, key, GGUF_STRING, &string, sizeof string);
}

void drop_keys(struct edit *edit, const char *start_of_key)
{
    size_t n_before = edit->n_values, length = strlen(start_of_key);
    for (size_t i = n_before; i-- > 0;)
        if (edit->values[i].key.length >= length && !memcmp(edit->values[i].key.bytes, start_of_key, length))
            edit->values[i] = edit->values[--edit->n_values];
    assert_true(edit->n_values < n_before);
}

/* ---- Tensors ---- */

struct tensor *find_tensor(struct edit *edit, const char *name)
{
    for (size_t i = 0; i < edit->n_tensors; i++)
        if (gguf_string_is(edit->tensors[i].name, name))
            return &edit->tensors[i];
    return NULL;
}

struct tensor *tensor_named(struct edit *edit, const char *name)
{
    struct tensor *tensor = find_tensor(edit, name);
    if (!tensor) {
        fail_msg("there is no tensor %s", name);
        abort(); /* not reached, which the analyser cannot see */
    }
    return tensor;
}

void drop_tensor(struct edit *edit, const char *name)
{
    struct tensor *tensor = tensor_named(edit, name);
    *tensor = edit->tensors[--edit->n_tensors];
}

void copy_tensor(struct edit *edit, const char *name, const char *new_name)
{
    assert_true(edit->n_tensors < COUNT(edit->tensors));
    edit->tensors[edit->n_tensors] = *tensor_named(edit, name);
    edit->tensors[edit->n_tensors++].name = string_of(new_name);
}

void join_tensors(struct edit *edit, const char *new_name, const char *const *names)
{
    struct tensor joined = *tensor_named(edit, *names);
    joined.name = string_of(new_name);
    drop_tensor(edit, *names);
    while (*++names) {
        const struct tensor *next = tensor_named(edit, *names);
        assert_int_equal(next->type, joined.type);
        uint8_t *data = temporary(joined.bytes + next->bytes);
        memcpy(mempcpy(data, joined.data, joined.bytes), next->data, next->bytes);
        joined.data = data;
        joined.bytes += next->bytes;
        joined.shape[joined.rank - 1] += next->shape[joined.rank - 1];
        drop_tensor(edit, *names);
    }
    edit->tensors[edit->n_tensors++] = joined;
}

static void *replace_data(struct tensor *tensor, enum tensor_type type)
{
    tensor->type = type;
    tensor->bytes = type_bytes(type, tensor->shape[0] * tensor->shape[1] * tensor->shape[2]);
    void *data = temporary(tensor->bytes);
    tensor->data = data;
    return data;
}

float *add_floats(struct edit *edit, const char *name, int64_t n_in, int64_t n_out, int64_t n_stacked)
{
    assert_true(edit->n_tensors < COUNT(edit->tensors));
    struct tensor *tensor = &edit->tensors[edit->n_tensors++];
    *tensor =
        (struct tensor){string_of(name), .rank = n_stacked > 1 ? 3 : 2, .shape = {n_in, n_out, n_stacked, 1}};
    return replace_data(tensor, TYPE_F32);
}

float *floats_of(struct edit *edit, const char *name, size_t *n_values)
{
    struct tensor *tensor = tensor_named(edit, name), old = *tensor;
    float *values = replace_data(tensor, TYPE_F32);
    *n_values = tensor->bytes / sizeof *values;
    decode_blocks(values, (enum tensor_type)old.type, old.data, *n_values);
    return values;
}

void scale_as_floats(struct edit *edit, const char *name, float factor)
{
    size_t n_values;
    float *values = floats_of(edit, name, &n_values);
    for (size_t i = 0; i < n_values; i++)
        values[i] *= factor;
}

void make_bf16(struct edit *edit, const char *name)
{
    size_t n_values;
    const char *floats = (const char *)floats_of(edit, name, &n_values);
    uint16_t *halves = replace_data(tensor_named(edit, name), TYPE_BF16);
    for (size_t i = 0; i < n_values; i++)
        memcpy(&halves[i], floats + i * sizeof(float) + sizeof *halves, sizeof *halves);
}

/* ---- Writing ---- */

static void put_bytes(FILE *file, const void *bytes, size_t n_bytes)
{
    assert_int_equal(fwrite(bytes, 1, n_bytes, file), n_bytes);
}

static void put_integer(FILE *file, uint64_t integer, size_t width)
{
    put_bytes(file, &integer, width);
}

static void put_string(FILE *file, struct gguf_string string)
{
    put_integer(file, string.length, 8);
    put_bytes(file, string.bytes, string.length);
}

static void put_value(FILE *file, const struct gguf_value *value)
{
    put_string(file, value->key);
    if (value->is_array)
        put_integer(file, GGUF_ARRAY, 4);
    put_integer(file, value->kind, 4);
    if (value->is_array)
        put_integer(file, value->count, 8);
    const uint8_t *end =
        value->data + (value->kind == GGUF_STRING ? 0 : value->count * gguf_kind_bytes(value->kind));
    for (size_t i = 0; value->kind == GGUF_STRING && i < value->count; i++)
        gguf_next_string(&end);
    put_bytes(file, value->data, end - value->data);
}

static void pad(FILE *file)
{
    while (ftell(file) % ALIGNMENT)
        put_integer(file, 0, 1);
}

static void put_model(FILE *file, const struct edit *edit)
{
    put_bytes(file, "GGUF\3\0\0\0", 8);
    put_integer(file, edit->n_tensors, 8);
    put_integer(file, edit->n_values, 8);
    for (size_t i = 0; i < edit->n_values; i++)
        put_value(file, &edit->values[i]);
    size_t offset = 0;
    for (const struct tensor *tensor = edit->tensors; tensor < edit->tensors + edit->n_tensors; tensor++) {
        put_string(file, tensor->name);
        put_integer(file, tensor->rank, 4);
        put_bytes(file, tensor->shape, tensor->rank * sizeof *tensor->shape);
        put_integer(file, tensor->type, 4);
        put_integer(file, offset, 8);
        offset += (tensor->hole_bytes + tensor->bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    }
    pad(file);
    for (size_t i = 0; i < edit->n_tensors; i++) {
        assert_int_equal(fseek(file, (long)edit->tensors[i].hole_bytes, SEEK_CUR), 0);
        put_bytes(file, edit->tensors[i].data, edit->tensors[i].bytes);
        pad(file);
    }
}

const char *make_folder(void)
{
    const char *parent = getenv("TMPDIR");
    char *folder = (char *)text_of("%s/voltaic-engine-XXXXXX", parent ? parent : "/tmp");
    assert_non_null(mkdtemp(folder));
    return folder;
}

void save_edited(const char *path, struct edit *edit)
{
    FILE *file = fopen(path, "wb");
    if (!file)
        abort();
    put_model(file, edit);
    assert_int_equal(fclose(file), 0);
    abandon_edit(edit);
}

voltaic_status open_edited(voltaic_model **model, struct edit *edit)
{
    const char *folder = make_folder(), *path = text_of("%s/edited.gguf", folder);
    save_edited(path, edit);
    voltaic_status status = voltaic_model_open(model, path, &error);
    unlink(path);
    rmdir(folder);
    return status;
}

voltaic_model *edited(struct edit *edit)
{
    voltaic_model *model;
    OK(open_edited(&model, edit));
    return model;
}

voltaic_model *open_uniform(void)
{
    const char *folder = make_folder(), *path = text_of("%s/uniform.gguf", folder);
    voltaic_model *model;
    write_reciter(path, "", NULL);
    OK(voltaic_model_open(&model, path, &error));
    unlink(path);
    rmdir(folder);
    return model;
}
