#include "tests/engine/text/tokenizer/vocabulary.h"

struct entry {
    const char *spelling;
    uint32_t type;
};

static void put_tokens(struct builder *b, bool is_bpe, const struct entry *entries, size_t n_entries)
{
    put_array_key(b, "tokenizer.ggml.tokens", GGUF_STRING, 256 + n_entries);
    for (int byte = 0, next_stand_in = 256; byte < 256; byte++) {
        bool is_visible = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
        int code_point = is_visible ? byte : next_stand_in++;
        char spelling[16];
        if (!is_bpe)
            snprintf(spelling, sizeof spelling, "<0x%02X>", byte);
        else if (code_point < 128)
            snprintf(spelling, sizeof spelling, "%c", code_point);
        else
            snprintf(spelling, sizeof spelling, "%c%c", 0xc0 + code_point / 64, 0x80 + code_point % 64);
        put_string(b, spelling);
    }
    for (size_t i = 0; i < n_entries; i++)
        put_string(b, entries[i].spelling);

    put_array_key(b, "tokenizer.ggml.token_type", GGUF_I32, 256 + n_entries);
    for (int byte = 0; byte < 256; byte++)
        put_integer(b, is_bpe ? NORMAL : BYTE, 4);
    for (size_t i = 0; i < n_entries; i++)
        put_integer(b, entries[i].type, 4);
}

void build_bpe(struct builder *b, const char *pre)
{
    static const struct entry entries[BPE_COUNT - 256] = {
        {"bc", NORMAL},       {"ab", NORMAL},
        {"aa", NORMAL},       {"aaaa", NORMAL},
        {"ĠĠ", NORMAL},       {"abc", NORMAL},
        {"<s", NORMAL},       {"<s>", CONTROL},
        {"</s>", CONTROL},    {"<|im_end|>", USER_DEFINED},
        {"xy", USER_DEFINED}, {"yz é", USER_DEFINED},
        {"[PAD268]", UNUSED},
    };
    static const char *const merges[] = {"b c", "a b", "a a", "aa aa", "Ġ Ġ", "< s", "<s >"};
    start_file(b);
    put_string_key(b, "tokenizer.ggml.model", "gpt2");
    if (pre)
        put_string_key(b, "tokenizer.ggml.pre", pre);
    put_u32_key(b, "tokenizer.ggml.bos_token_id", BPE_BOS);
    put_u32_key(b, "tokenizer.ggml.eos_token_id", BPE_EOS);
    put_tokens(b, true, entries, COUNT(entries));
    put_array_key(b, "tokenizer.ggml.merges", GGUF_STRING, COUNT(merges));
    for (size_t i = 0; i < COUNT(merges); i++)
        put_string(b, merges[i]);
}

void build_sentencepiece(struct builder *b)
{
    static const struct entry entries[SPM_COUNT - 256] = {
        {"<unk>", UNKNOWN}, {"<s>", CONTROL}, {"</s>", CONTROL}, {"bc", NORMAL},
        {"ab", NORMAL},     {"aa", NORMAL},   {"Hi", NORMAL},    {"▁Hi", NORMAL},
        {"<s", NORMAL},     {"▁", NORMAL},    {"a", NORMAL},     {"c", NORMAL},
    };
    start_file(b);
    put_string_key(b, "tokenizer.ggml.model", "llama");
    put_tokens(b, false, entries, COUNT(entries));
    put_array_key(b, "tokenizer.ggml.scores", GGUF_F32, SPM_COUNT);
    for (int id = 0; id < SPM_COUNT; id++)
        put_bytes(b, &(float){(float)-id}, 4);
}

void set_token_type(struct builder *b, int32_t token, uint32_t type)
{
    overwrite(b, offset_after(b, "token_type") + 16 + 4 * (size_t)token, type, 4);
}

struct opened open_bytes(const void *bytes, size_t n_bytes)
{
    struct opened opened = {0};
    struct error err;
    if (gguf_parse(&opened.file, bytes, n_bytes, &err) ||
        tokenizer_open(&opened.tokenizer, &opened.file, &err))
        fail_msg("%s", err.message);
    return opened;
}

void close_opened(struct opened *opened)
{
    tokenizer_close(opened->tokenizer);
    gguf_close(&opened->file);
}

struct gguf_string decode_tokens(const struct tokenizer *tokenizer, const int32_t *tokens, size_t n_tokens)
{
    char *bytes = NULL;
    size_t n_bytes = 0;
    FILE *out = open_memstream(&bytes, &n_bytes);
    if (!out)
        abort();
    for (size_t i = 0; i < n_tokens; i++) {
        struct gguf_string piece = tokenizer_piece(tokenizer, tokens[i]);
        fwrite(piece.bytes, 1, piece.length, out);
    }
    assert_int_equal(fclose(out), 0);
    return (struct gguf_string){bytes, n_bytes};
}
