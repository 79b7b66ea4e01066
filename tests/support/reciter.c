#include "tests/support/reciter.h"

#include "gguf/gguf.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 64, MAX_VOCAB = RECITER_PIECES + WIDTH };

const char *const reciter_markers[] = {"<|endoftext|>",
                                       "<think>",
                                       "</think>",
                                       "<tool_call>",
                                       "</tool_call>",
                                       "[THINK]",
                                       "[/THINK]",
                                       "[TOOL_CALLS]",
                                       "[CALL_ID]",
                                       "[ARGS]",
                                       "<|python_tag|>",
                                       "<|channel>",
                                       "<channel|>",
                                       "<|tool_call>",
                                       "<|\"|>",
                                       "<｜tool▁calls▁begin｜>",
                                       "<|start|>",
                                       "<|channel|>",
                                       "<|constrain|>",
                                       "<|message|>",
                                       "<|eom|>",
                                       "<|end|>",
                                       "<|call|>",
                                       "<|return|>",
                                       "▁"};

static void put(FILE *file, uint64_t value, size_t width)
{
    fwrite(&value, width, 1, file);
}

/* A text, and then a number unless its width is 0. */
static void put_text(FILE *file, const char *text, uint64_t value, size_t width)
{
    put(file, strlen(text), 8);
    fputs(text, file);
    put(file, value, width);
}

static void put_metadata(FILE *file, const char *template, const char *const *spellings, int n_vocab)
{
    const char *const strings[][2] = {{"general.architecture", "llama"},
                                      {"tokenizer.ggml.model", "llama"},
                                      {"tokenizer.chat_template", template}};
    static const struct {
        const char *key;
        uint32_t kind, bits;
    } numbers[] = {{"llama.block_count", GGUF_U32, 1},
                   {"llama.context_length", GGUF_U32, 8192},
                   {"llama.embedding_length", GGUF_U32, WIDTH},
                   {"llama.feed_forward_length", GGUF_U32, WIDTH},
                   {"llama.attention.head_count", GGUF_U32, 1},
                   {"llama.attention.layer_norm_rms_epsilon", GGUF_F32, 0x35800000 /* 2^-20 */},
                   {"tokenizer.ggml.bos_token_id", GGUF_U32, RECITER_END},
                   {"tokenizer.ggml.eos_token_id", GGUF_U32, RECITER_END},
                   {"tokenizer.ggml.add_space_prefix", GGUF_BOOL, 0}};
    put(file, 3 + sizeof numbers / sizeof *numbers + 3, 8);
    for (int i = 0; i < 3; i++) {
        put_text(file, strings[i][0], GGUF_STRING, 4);
        put_text(file, strings[i][1], 0, 0);
    }
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        put_text(file, numbers[i].key, numbers[i].kind, 4);
        put(file, numbers[i].bits, numbers[i].kind == GGUF_BOOL ? 1 : 4);
    }
    put_text(file, "tokenizer.ggml.tokens", GGUF_ARRAY | (uint64_t)GGUF_STRING << 32, 8);
    put(file, n_vocab, 8);
    for (int id = 0; id < n_vocab; id++) {
        char byte[16];
        snprintf(byte, sizeof byte, "<0x%02X>", id);
        put_text(file, id < RECITER_END ? byte : spellings[id], 0, 0);
    }
    put_text(file, "tokenizer.ggml.scores", GGUF_ARRAY | (uint64_t)GGUF_F32 << 32, 8);
    put(file, n_vocab, 8);
    for (int id = 0; id < n_vocab; id++)
        put(file, 0, 4);
    put_text(file, "tokenizer.ggml.token_type", GGUF_ARRAY | (uint64_t)GGUF_I32 << 32, 8);
    put(file, n_vocab, 8);
    enum { NORMAL = 1, CONTROL = 3, USER_DEFINED = 4, BYTE = 6 };
    for (int id = 0; id < n_vocab; id++)
        put(file,
            id < RECITER_END      ? BYTE
            : id >= RECITER_SPACE ? NORMAL
            : *spellings[id] == '[' || (spellings[id][1] == '|' && strstr(spellings[id], "|>"))
                ? CONTROL
                : USER_DEFINED,
            4);
}

/* The layer adds nothing, so the logits follow from the latest token alone. */
static void put_tensors(FILE *file, const float *embedding, const float *output, int n_vocab)
{
    static const char *const names[] = {"token_embd",      "output",         "output_norm",
                                        "blk.0.attn_norm", "blk.0.ffn_norm", "blk.0.attn_q",
                                        "blk.0.attn_k",    "blk.0.attn_v",   "blk.0.attn_output",
                                        "blk.0.ffn_gate",  "blk.0.ffn_up",   "blk.0.ffn_down"};
    for (size_t i = 0, offset = 0; i < 12; i++) {
        char name[32];
        size_t n_rows = i < 2 ? (size_t)n_vocab : i < 5 ? 1 : WIDTH;
        snprintf(name, sizeof name, "%s.weight", names[i]);
        put_text(file, name, 2, 4);
        put(file, WIDTH, 8);
        put(file, n_rows, 8);
        put(file, TYPE_F32, 4);
        put(file, offset, 8);
        offset += n_rows * WIDTH * sizeof(float);
    }
    while (ftell(file) % 32)
        put(file, 0, 1);
    fwrite(embedding, WIDTH * sizeof(float), n_vocab, file);
    fwrite(output, WIDTH * sizeof(float), n_vocab, file);
    for (int i = 0; i < (3 + 7 * WIDTH) * WIDTH; i++)
        fwrite(&(float){i < 3 * WIDTH ? 1 : 0}, sizeof(float), 1, file);
}

void write_reciter(const char *path, const char *template, const char *const *pieces)
{
    const char *spellings[MAX_VOCAB] = {0};
    memcpy(spellings + RECITER_END, reciter_markers, sizeof reciter_markers);
    float(*embedding)[WIDTH] = calloc(2 * MAX_VOCAB, sizeof *embedding),
    (*output)[WIDTH] = embedding + MAX_VOCAB;
    FILE *file = fopen(path, "wb");
    if (!embedding || !file)
        abort();
    /* A piece's embedding names the place after it, and that of any other token the first place. */
    for (int id = 0; id < MAX_VOCAB; id++)
        embedding[id][0] = 1;
    int n_vocab = RECITER_PIECES, place = 0;
    for (; pieces && pieces[place]; place++) {
        int id = RECITER_END;
        while (id < n_vocab && strcmp(spellings[id], pieces[place]) != 0)
            id++;
        n_vocab += id == n_vocab;
        spellings[id] = pieces[place];
        output[id][place] = 4;
        embedding[id][place + 1] = embedding[id][0] ? 1 : 1 - (float)place / 2048;
        embedding[id][0] = 0;
    }
    output[RECITER_END][place] = pieces ? 4 : 0;

    fputs("GGUF", file);
    put(file, 3, 4);
    put(file, 12, 8);
    put_metadata(file, template, spellings, n_vocab);
    put_tensors(file, *embedding, *output, n_vocab);
    free(embedding);
    if (fclose(file))
        abort();
}
