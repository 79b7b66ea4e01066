#include "tests/gguf/support.h"

void put_bytes(struct builder *b, const void *bytes, size_t n_bytes)
{
    assert_true(n_bytes <= sizeof b->bytes - b->n_bytes);
    memcpy(b->bytes + b->n_bytes, bytes, n_bytes);
    b->n_bytes += n_bytes;
}

void put_integer(struct builder *b, uint64_t value, size_t width)
{
    put_bytes(b, &value, width);
}

void put_string(struct builder *b, const char *text)
{
    put_integer(b, strlen(text), 8);
    put_bytes(b, text, strlen(text));
}

void start_file(struct builder *b)
{
    b->n_bytes = 0;
    put_bytes(b, "GGUF", 4);
    put_integer(b, 3, 4);
    put_integer(b, 0, 8);
    put_integer(b, 0, 8);
}

void put_key(struct builder *b, const char *key, enum gguf_kind kind)
{
    b->bytes[KEY_COUNT_AT]++;
    put_string(b, key);
    put_integer(b, kind, 4);
}

void put_array_key(struct builder *b, const char *key, enum gguf_kind kind, uint64_t count)
{
    put_key(b, key, GGUF_ARRAY);
    put_integer(b, kind, 4);
    put_integer(b, count, 8);
}

void put_string_key(struct builder *b, const char *key, const char *text)
{
    put_key(b, key, GGUF_STRING);
    put_string(b, text);
}

void put_u32_key(struct builder *b, const char *key, uint32_t value)
{
    put_key(b, key, GGUF_U32);
    put_integer(b, value, 4);
}

void put_tensor(struct builder *b, const char *name, uint32_t type, uint64_t row_length, uint64_t n_rows,
                uint64_t offset)
{
    b->bytes[TENSOR_COUNT_AT]++;
    put_string(b, name);
    put_integer(b, 2, 4);
    put_integer(b, row_length, 8);
    put_integer(b, n_rows, 8);
    put_integer(b, type, 4);
    put_integer(b, offset, 8);
}

void put_data(struct builder *b, size_t alignment, size_t n_bytes)
{
    while (b->n_bytes % alignment)
        put_integer(b, 0, 1);
    for (size_t i = 0; i < n_bytes; i++)
        put_integer(b, i, 1);
}

size_t offset_after(const struct builder *b, const char *text)
{
    const uint8_t *found = memmem(b->bytes, b->n_bytes, text, strlen(text));
    assert_non_null(found);
    return (size_t)(found - b->bytes) + strlen(text);
}

void overwrite(struct builder *b, size_t offset, uint64_t value, size_t width)
{
    assert_true(offset + width <= b->n_bytes);
    memcpy(b->bytes + offset, &value, width);
}

void write_file(const char *path, const void *bytes, size_t n_bytes)
{
    FILE *out = fopen(path, "wb");
    if (!out)
        abort();
    assert_int_equal(fwrite(bytes, 1, n_bytes, out), n_bytes);
    assert_int_equal(fclose(out), 0);
}

void *exact_copy(const void *bytes, size_t n_bytes)
{
    void *copy = malloc(n_bytes ? n_bytes : 1);
    if (!copy)
        abort();
    return memcpy(copy, bytes, n_bytes);
}

void expect_error(enum status got, const struct error *err, enum status want, const char *phrase)
{
    if (got != want || err->status != want || !strstr(err->message, phrase))
        fail_msg("got status %d, \"%s\"; expected %d, with \"%s\"", got, got ? err->message : "", want,
                 phrase);
}

void expect_text(struct gguf_string got, struct gguf_string want)
{
    if (got.length != want.length || memcmp(got.bytes, want.bytes, want.length) != 0)
        fail_msg("got %zu bytes, \"%.*s\"; expected %zu, \"%.*s\"", got.length, GGUF_PRINT(got), want.length,
                 GGUF_PRINT(want));
}

uint32_t random_below(uint64_t *state, size_t bound)
{
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)((*state >> 32) * bound >> 32);
}

char *read_test_data(size_t *n_bytes, const char *folder, const char *name, const char *suffix)
{
    if (!getenv("VOLTAIC_TEST_DATA"))
        skip();
    char command[256], chunk[1 << 16], *bytes = NULL;
    snprintf(command, sizeof command, "%s \"$VOLTAIC_TEST_DATA/%s/%s%s\"",
             strstr(suffix, ".xz") ? "xz -dc" : "cat", folder, name, suffix);
    FILE *in = popen(command, "r"), *out = open_memstream(&bytes, n_bytes);
    if (!in || !out)
        abort();
    while (!feof(in) && !ferror(in))
        fwrite(chunk, 1, fread(chunk, 1, sizeof chunk, in), out);
    assert_int_equal(fclose(out), 0);
    assert_int_equal(pclose(in), 0);
    return bytes;
}

uint8_t byte_of(const struct gguf *file, const char *tensor, size_t offset)
{
    uint8_t byte;
    struct error err;
    assert_int_equal(gguf_read(&byte, gguf_find_tensor(file, tensor), offset, 1, &err), STATUS_OK);
    return byte;
}
