/* Files that cannot run are refused by name before any upload. */
#include "tests/support/refusal.h"
#include "tests/support/session.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <unistd.h>

CASE(ON_HOST, a_cut_file_is_incomplete_and_named)
{
    struct edit *whole = edit_fixture("qwen3");
    const uint8_t *in_table = (const uint8_t *)whole->tensors[0].name.bytes;
    const size_t cuts[] = {10, 300, in_table - whole->original, whole->n_original_bytes - 1};
    const char *folder = make_folder(), *path = text_of("%s/cut.gguf", folder);
    for (size_t i = 0; i < COUNT(cuts); i++) {
        int descriptor = creat(path, 0600);
        assert_int_equal(write(descriptor, whole->original, cuts[i]), cuts[i]);
        close(descriptor);
        voltaic_model *model;
        REFUSED(voltaic_model_open(&model, path, &error), VOLTAIC_ERROR_FORMAT, "incomplete");
        expect_phrase(error.message, path);
        assert_null(model);
    }
    unlink(path);
    rmdir(folder);
    abandon_edit(whole);
}

CASE(ON_HOST, metadata_of_megabytes_is_read_whole)
{
    enum { N_INTEGERS = 1 << 20 };
    struct edit *edit = edit_fixture("qwen3");
    set_integers(edit, "general.padding", temporary(N_INTEGERS * sizeof(int32_t)), N_INTEGERS);
    struct session session = start(edited(edit), device, (struct setup){0});
    expect_logprobs(QWEN3, device, score(&session, fixture_tokens(40), 40), reference_logprobs(QWEN3), 39);
    stop(&session);
}

CASE(ON_HOST, side_files_say_what_they_are)
{
    static const char *const kinds[][3] = {
        {"general.architecture", "clip",
         "mmproj file, the vision part of a model; get the model's main GGUF"},
        {"general.type", "mmproj", "mmproj file"},
        {"general.type", "adapter", "LoRA adapter"},
        {"general.type", "imatrix", "importance matrix"},
    };
    for (size_t i = 0; i < COUNT(kinds); i++) {
        struct edit *edit = edit_fixture("llama");
        set_string(edit, kinds[i][0], kinds[i][1]);
        voltaic_model *model;
        REFUSED(open_edited(&model, edit), VOLTAIC_ERROR_FORMAT, kinds[i][2]);
    }
}

CASE(ON_HOST, a_lone_mtp_file_says_what_it_is)
{
    struct edit *edit = edit_fixture("qwen35");
    set_integer(edit, "qwen35.nextn_predict_layers", 1);
    for (size_t i = edit->n_tensors; i-- > 0;) {
        const char *name = text_of("%.*s", GGUF_PRINT(edit->tensors[i].name));
        if (strstr(name, "blk.") && !strstr(name, "blk.3."))
            drop_tensor(edit, name);
    }
    voltaic_model *model;
    REFUSED(open_edited(&model, edit), VOLTAIC_ERROR_FORMAT, "an MTP file");
    expect_phrase(error.message, "get the model's main GGUF");
}

/* The first part has the keys and no tensors. */
static void save_part(const char *path, int part)
{
    struct edit *edit = edit_fixture("qwen3");
    size_t n_tensors = edit->n_tensors, n_first = n_tensors / 2;
    edit->n_values = part == 0 ? edit->n_values : 0;
    edit->n_tensors = part == 0 ? 0 : part == 1 ? n_first : n_tensors - n_first;
    if (part == 2)
        memmove(edit->tensors, edit->tensors + n_first, edit->n_tensors * sizeof *edit->tensors);
    set_integer(edit, "split.no", part);
    set_integer(edit, "split.count", 3);
    set_integer(edit, "split.tensors.count", (int64_t)n_tensors);
    save_edited(path, edit);
}

CASE(ON_HOST, a_split_model_loads_from_any_part_and_a_missing_part_is_named)
{
    const char *folder = make_folder(), *paths[3];
    for (int part = 0; part < 3; part++) {
        paths[part] = text_of("%s/split-%05d-of-00003.gguf", folder, part + 1);
        save_part(paths[part], part);
    }
    voltaic_model *model = open_fixture(QWEN3);
    uint64_t whole, digest;
    OK(voltaic_model_digest(model, &whole, &error));
    voltaic_model_close(model);
    for (int part = 0; part < 3; part++) {
        OK(voltaic_model_open(&model, paths[part], &error));
        OK(voltaic_model_digest(model, &digest, &error));
        assert_int_equal(digest, whole);
        voltaic_model_info info = {.size = sizeof info};
        OK(voltaic_model_describe(model, &info, &error));
        assert_true(info.file_bytes > info.n_parameters / 2); /* of all parts */
        struct session session = start(model, device, (struct setup){0});
        expect_logprobs(QWEN3, device, score(&session, fixture_tokens(40), 40), reference_logprobs(QWEN3),
                        39);
        stop(&session);
    }
    unlink(paths[2]);
    REFUSED(voltaic_model_open(&model, paths[0], &error), VOLTAIC_ERROR_IO, "split-00003-of-00003.gguf");
    unlink(paths[1]);
    unlink(paths[0]);
    rmdir(folder);
}

static struct edit *with_unknown_architecture_and_types(void)
{
    struct edit *edit = edit_fixture("qwen2");
    set_string(edit, "general.architecture", "mamba");
    tensor_named(edit, "blk.0.attn_q.weight")->type = TYPE_ID_TQ1_0;
    tensor_named(edit, "blk.0.attn_k.weight")->type = TYPE_ID_TQ1_0;
    tensor_named(edit, "output.weight")->type = TYPE_ID_UNDEFINED;
    return edit;
}

CASE(ON_HOST, all_that_is_unsupported_is_named_at_once)
{
    const char *architecture =
        "the architecture \"mamba\" is not supported; supported: deepseek2, gemma3, gemma4, "
        "gpt-oss, llama, mistral3, muse-glimmer, qwen2, qwen3, qwen3moe, ";
    const char *types = "TQ1_0 (as in blk.0.attn_k.weight), id 1234; supported: F32, F16, BF16, ";
    expect_refusal(with_unknown_architecture_and_types(), VOLTAIC_ERROR_UNSUPPORTED, architecture);
    expect_phrase(error.message, types);

    struct edit *edit = with_unknown_architecture_and_types();
    set_string(edit, "tokenizer.ggml.pre", "novel");
    voltaic_model *model;
    REFUSED(open_edited(&model, edit), VOLTAIC_ERROR_UNSUPPORTED, "\"novel\"");
    expect_phrase(error.message, architecture);
    expect_phrase(error.message, types);
}

CASE(ON_HOST, inkling_and_gemmas_assistant_are_refused_by_name)
{
    static const char *const names[] = {"inkling2", "inkling2_loop", "gemma4-assistant"};
    for (size_t i = 0; i < COUNT(names); i++) {
        struct edit *edit = edit_fixture("gemma4-e");
        set_string(edit, "general.architecture", names[i]);
        expect_refusal(edit, VOLTAIC_ERROR_UNSUPPORTED,
                       text_of("the architecture \"%s\" is not supported", names[i]));
    }
}

CASE(ON_HOST, a_file_that_cannot_run_still_tokenizes)
{
    struct edit *vocabulary = edit_fixture("qwen2"), *again = edit_fixture("qwen2");
    vocabulary->n_tensors = again->n_tensors = 0;
    expect_refusal(again, VOLTAIC_ERROR_FORMAT, "no tensors");
    voltaic_model *models[] = {edited(vocabulary), edited(with_unknown_architecture_and_types())};
    for (size_t i = 0; i < 2; i++) {
        voltaic_token *tokens;
        size_t n_tokens;
        OK(voltaic_tokenize(models[i], "12", 2, 0, &tokens, &n_tokens, &error));
        assert_int_equal(n_tokens, 2);
        assert_int_equal(tokens[1], '2');
        voltaic_free(tokens);
        voltaic_model_close(models[i]);
    }
}

/* A tensor that may be left out gives NULL, and one with an alternative gives that. */
static const char *name_when_missing(const struct fixture *fixture, const char *name)
{
    static const char *const alternatives[][2] = {
        {"ffn_gate_up_exps", "ffn_gate_exps"}, {"ssm_ba", "ssm_beta"}, {"ssm_in", "attn_qkv"}};
    for (size_t i = 0; i < COUNT(alternatives); i++)
        if (strstr(name, alternatives[i][0]))
            return text_of("%.*s%s.weight", (int)strlen("blk.0."), name, alternatives[i][1]);
    const char *optional = "@(output.weight|rope_freqs.weight|*.@(layer_output_scale.weight|ffn_down_exps."
                           "scale|exp_probs_b.bias))";
    bool is_optional =
        !fnmatch(optional, name, FNM_EXTMATCH) || ((fixture == GEMMA4_MOE || fixture == GEMMA4_E) &&
                                                   !fnmatch("blk.[13].attn_v.*", name, 0)); /* global */
    return is_optional ? NULL : name;
}

CASE(ON_HOST, each_missing_tensor_is_named)
{
    for (const struct fixture *fixture = fixtures; fixture < fixtures + N_FIXTURES; fixture++) {
        for (size_t i = 0, n_tensors = 1; i < n_tensors; i++) {
            struct edit *edit = edit_fixture(fixture->name);
            const char *name = text_of("%.*s", GGUF_PRINT(edit->tensors[i].name));
            n_tensors = edit->n_tensors;
            drop_tensor(edit, name);
            name = name_when_missing(fixture, name);
            if (!name)
                abandon_edit(edit);
            else
                expect_refusal(edit, VOLTAIC_ERROR_FORMAT, text_of("the tensor %s is missing", name));
        }
    }
}

CASE(ON_HOST, a_tensor_of_the_wrong_shape_is_named_with_both_shapes)
{
    struct edit *edit = edit_fixture("qwen35");
    tensor_named(edit, "blk.3.attn_q.weight")->shape[1] = 1024;
    expect_refusal(edit, VOLTAIC_ERROR_FORMAT,
                   "blk.3.attn_q.weight has the shape [256, 1024], expected [256, 2048]");

    edit = edit_fixture("qwen35");
    tensor_named(edit, "blk.1.ssm_a")->shape[0] = 2;
    expect_refusal(edit, VOLTAIC_ERROR_FORMAT, "blk.1.ssm_a has the shape [2, 1], expected [4, 1]");

    edit = edit_fixture("qwen3");
    struct tensor *up = tensor_named(edit, "blk.0.ffn_up.weight");
    up->rank = 3;
    up->shape[1] /= 2;
    up->shape[2] = 2;
    expect_refusal(edit, VOLTAIC_ERROR_FORMAT, "blk.0.ffn_up.weight has 3 dimensions");

    edit = edit_fixture("qwen35moe");
    tensor_named(edit, "blk.0.ffn_gate_up_exps.weight")->shape[1] = 64;
    expect_refusal(edit, VOLTAIC_ERROR_FORMAT,
                   "blk.0.ffn_gate_up_exps.weight has the shape [256, 64, 8], expected [256, 128, 8]");

    edit = edit_fixture("qwen3moe");
    tensor_named(edit, "blk.1.ffn_down_exps.weight")->shape[2] = 3;
    expect_refusal(edit, VOLTAIC_ERROR_FORMAT,
                   "blk.1.ffn_down_exps.weight has the shape [256, 256, 3], expected [256, 256, 4]");

    edit = edit_fixture("llama");
    tensor_named(edit, "rope_freqs.weight")->shape[0] = 16;
    expect_refusal(edit, VOLTAIC_ERROR_FORMAT, "rope_freqs.weight must hold 32 F32 values");
}

CASE(ON_HOST, a_tensor_that_nothing_uses_is_not_ignored)
{
    struct edit *edit = edit_fixture("llama");
    copy_tensor(edit, "output_norm.weight", "blk.1.post_ffw_norm.weight");
    expect_refusal(edit, VOLTAIC_ERROR_UNSUPPORTED, "blk.1.post_ffw_norm.weight");
    edit = edit_fixture("llama");
    set_integer(edit, "llama.block_count", 2);
    expect_refusal(edit, VOLTAIC_ERROR_UNSUPPORTED, "blk.2.");
    edit = edit_fixture("qwen3moe");
    copy_tensor(edit, "output_norm.weight", "blk.0.exp_probs_b.bias");
    expect_refusal(edit, VOLTAIC_ERROR_UNSUPPORTED, "blk.0.exp_probs_b.bias");
}

/* The same matrices, read as twice the heads of half the size. */
static struct edit *with_heads_of_32(void)
{
    struct edit *edit = edit_fixture("qwen2");
    set_integer(edit, "qwen2.attention.head_count", 8);
    set_integer(edit, "qwen2.attention.head_count_kv", 4);
    drop_keys(edit, "qwen2.attention.key_length");
    drop_keys(edit, "qwen2.attention.value_length");
    drop_keys(edit, "qwen2.rope.dimension_count");
    return edit;
}

CASE(ON_CARD, a_head_size_that_only_the_cpu_runs_is_refused_and_not_moved_there)
{
    struct session session = start(edited(with_heads_of_32()), "CPU", (struct setup){0});
    stop(&session);
    expect_refusal_on(device, with_heads_of_32(), VOLTAIC_ERROR_UNSUPPORTED, "head size 32");
    expect_refusal_on(NULL, with_heads_of_32(), VOLTAIC_ERROR_UNSUPPORTED, "head size 32");
}
