/* The outside reference: the logits of llama.cpp's CPU back end after each token, as raw FP32 [rows][vocab].
 * With an installed llama.cpp in $L:
 *     cc -O2 -I. -I$L/include tools/quality/llama_logits.c -L$L/lib -Wl,-rpath,$L/lib -lllama -o llama-logits
 */
#include <llama.h>
#include <string.h>

#include "tools/quality/logits_io.h"

/* From 32 rows up, a build with BLAS would expand the weights and bypass its own quantized kernels. */
enum { CHUNK_ROWS = 16 };

static void log_errors(enum ggml_log_level level, const char *text, void *user)
{
    (void)user;
    if (level == GGML_LOG_LEVEL_ERROR)
        fputs(text, stderr);
}

static struct llama_context *open_context(struct llama_model *model, int32_t n_ids, enum ggml_type kv_type)
{
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = (uint32_t)n_ids;
    params.n_batch = params.n_ubatch = CHUNK_ROWS;
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = params.type_v = kv_type;
    params.flash_attn_type = /* which quantized values need */
        kv_type > GGML_TYPE_F16 ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.op_offload = false;
    return llama_init_from_model(model, params);
}

int main(int argc, char **argv)
{
    static const char *const names[] = {[GGML_TYPE_F32] = "f32",
                                        [GGML_TYPE_F16] = "f16",
                                        [GGML_TYPE_Q4_0] = "q4_0",
                                        [GGML_TYPE_Q8_0] = "q8_0"};
    enum ggml_type kv_type = 0;
    while (argc == 3 && kv_type <= GGML_TYPE_Q8_0 &&
           (!names[kv_type] || strcmp(argv[2], names[kv_type]) != 0))
        kv_type++;
    if (argc != 3 || kv_type > GGML_TYPE_Q8_0)
        errx(2, "usage: llama-logits MODEL f32|f16|q8_0|q4_0 <IDS >LOGITS, with the type of the KV cache");
    static int32_t ids[MAX_IDS];
    int32_t n_ids = read_ids(ids);

    llama_log_set(log_errors, NULL);
    llama_backend_init();
    struct llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = 0;
    struct llama_model *model = llama_model_load_from_file(argv[1], params);
    struct llama_context *context = model ? open_context(model, n_ids, kv_type) : NULL;
    if (!context)
        errx(1, "llama.cpp cannot run %s", argv[1]);
    size_t n_vocab = (size_t)llama_vocab_n_tokens(llama_model_get_vocab(model));

    int8_t every_row[CHUNK_ROWS];
    memset(every_row, 1, sizeof every_row);
    for (int32_t done = 0; done < n_ids; done += CHUNK_ROWS) {
        int32_t n_rows = n_ids - done < CHUNK_ROWS ? n_ids - done : CHUNK_ROWS;
        struct llama_batch batch = llama_batch_get_one(ids + done, n_rows);
        batch.logits = every_row;
        if (llama_decode(context, batch))
            errx(1, "llama.cpp failed at token %d", done);
        write_logits(llama_get_logits(context), (size_t)n_rows * n_vocab);
    }
    llama_free(context);
    llama_model_free(model);
    return 0;
}
