/* LoRA adapters. */
#include "tests/support/edit.h"
#include "tests/support/session.h"

#include <math.h>
#include <unistd.h>

#define QUERY "blk.0.attn_q.weight"
#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

enum { ALPHA = 6 };

static float *add_floats(struct edit *edit, const char *name, int64_t n_in, int64_t n_out, int64_t n_stacked)
{
    size_t bytes = n_in * n_out * n_stacked * sizeof(float);
    float *values = temporary(bytes);
    edit->tensors[edit->n_tensors++] =
        (struct tensor){{name, strlen(name)},        TYPE_F32,          n_stacked > 1 ? 3 : 2,
                        {n_in, n_out, n_stacked, 1}, (uint8_t *)values, bytes};
    return values;
}

static float root_mean_square(const float *values, int64_t count)
{
    float sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += values[i] * values[i];
    return sqrtf(sum / (float)count);
}

/* Random, and the same for the same arguments. Each row changes in proportion to its size, so the rows that a
 * fixture keeps empty for its router stay so. */
static struct edit *make_adapter(const struct fixture *fixture, int rank, const char *const *names)
{
    struct edit *adapter = temporary(sizeof *adapter), *base = edit_fixture(fixture->name);
    set_string(adapter, "general.type", "adapter");
    set_string(adapter, "general.architecture", fixture->name);
    set_string(adapter, "adapter.type", "lora");
    set_real(adapter, "adapter.lora.alpha", ALPHA);
    for (unsigned short seed[3] = {1, 2, rank}; *names; names++) {
        const int64_t *shape = tensor_named(base, *names)->shape;
        const float *weights = floats_of(base, *names, &(size_t){0});
        /* The embedding's A has a row for each token, and so the place of another matrix's B. */
        bool is_table = !strcmp(*names, "token_embd.weight");
        float *by_input = add_floats(adapter, text_of("%s.lora_%c", *names, is_table ? 'b' : 'a'),
                                     is_table ? rank : shape[0], is_table ? shape[0] : rank, shape[2]);
        float *by_row = add_floats(adapter, text_of("%s.lora_%c", *names, is_table ? 'a' : 'b'), rank,
                                   shape[1], shape[2]);
        for (int64_t i = 0; i < shape[0] * rank * shape[2]; i++)
            by_input[i] = (float)erand48(seed) - 0.5F;
        for (int64_t i = 0; i < rank * shape[1] * shape[2]; i++)
            by_row[i] =
                (2 * (float)erand48(seed) - 1) * root_mean_square(weights + i / rank * shape[0], shape[0]);
    }
    abandon_edit(base);
    return adapter;
}

static voltaic_status add(voltaic_model *model, struct edit *adapter, float strength)
{
    const char *folder = make_folder(), *path = text_of("%s/adapter.gguf", folder);
    save_edited(path, adapter);
    voltaic_status status = voltaic_model_add_adapter(model, path, strength, &error);
    unlink(path);
    rmdir(folder);
    return status;
}

static struct edit *plain_adapter(int rank)
{
    return make_adapter(QWEN3, rank, NAMES(QUERY));
}

static voltaic_model *adapted(voltaic_model *model, struct edit *adapter, float strength)
{
    OK(add(model, adapter, strength));
    return model;
}

/* Closes the model. */
static uint64_t last_digest(voltaic_model *model)
{
    uint64_t digest = 0;
    OK(voltaic_model_digest(model, &digest, &error));
    voltaic_model_close(model);
    return digest;
}

CASE(ON_HOST, what_is_no_plain_lora_of_the_architecture_is_refused_and_changes_nothing)
{
    static const struct {
        const char *key, *value, *phrase;
        voltaic_status status;
    } cases[] = {
        {"general.type", "model", "adapter.gguf: this is no adapter", VOLTAIC_ERROR_FORMAT},
        {"adapter.type", "control_vector", "\"control_vector\"", VOLTAIC_ERROR_UNSUPPORTED},
        {"general.architecture", "llama", "\"llama\", but the model's is \"qwen3\"", VOLTAIC_ERROR_FORMAT},
        {"adapter.lora.alpha", "six", "adapter.lora.alpha", VOLTAIC_ERROR_FORMAT},
        {"adapter.alora.invocation_tokens", "any", "aLoRA", VOLTAIC_ERROR_UNSUPPORTED},
    };
    voltaic_model *model = open_fixture(QWEN3);
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct edit *adapter = plain_adapter(4);
        set_string(adapter, cases[i].key, cases[i].value);
        REFUSED(add(model, adapter, 1), cases[i].status, cases[i].phrase);
    }
    struct edit *adapter = plain_adapter(4);
    set_real(adapter, "adapter.lora.alpha", NAN);
    REFUSED(add(model, adapter, 1), VOLTAIC_ERROR_FORMAT, "alpha is nan");
    REFUSED(add(model, make_adapter(QWEN3, 4, NAMES(NULL)), 1), VOLTAIC_ERROR_FORMAT, "no tensors");
    REFUSED(add(model, plain_adapter(4), INFINITY), VOLTAIC_ERROR_ARGUMENT, "strength");
    REFUSED(voltaic_model_add_adapter(model, "absent.gguf", 1, &error), VOLTAIC_ERROR_IO, "absent.gguf");
    REFUSED(voltaic_model_add_adapter(model, NULL, 1, &error), VOLTAIC_ERROR_ARGUMENT, "NULL");
    assert_int_equal(last_digest(model), last_digest(open_fixture(QWEN3)));

    struct session session = START(QWEN3, "CPU", 0);
    REFUSED(add(session.model, plain_adapter(4), 1), VOLTAIC_ERROR_ARGUMENT, "before the load");
    stop(&session);
}

CASE(ON_HOST, a_digest_covers_each_adapter_and_its_strength_but_not_their_order)
{
    struct edit *other_alpha = plain_adapter(4), *other_weights = plain_adapter(4),
                *renamed = plain_adapter(4);
    set_real(other_alpha, "adapter.lora.alpha", 1);
    scale_as_floats(other_weights, QUERY ".lora_b", 2);
    set_string(renamed, "general.name", "another");
    const uint64_t digests[] = {
        last_digest(open_fixture(QWEN3)),
        last_digest(adapted(open_fixture(QWEN3), plain_adapter(4), 1)),
        last_digest(adapted(open_fixture(QWEN3), plain_adapter(4), 0.5F)),
        last_digest(adapted(open_fixture(QWEN3), other_alpha, 1)),
        last_digest(adapted(open_fixture(QWEN3), other_weights, 1)),
        last_digest(adapted(adapted(open_fixture(QWEN3), plain_adapter(4), 1), plain_adapter(4), 1)),
        last_digest(adapted(adapted(open_fixture(QWEN3), plain_adapter(4), 1), plain_adapter(8), 2)),
    };
    for (size_t i = 0; i < COUNT(digests); i++)
        for (size_t j = 0; j < i; j++)
            assert_int_not_equal(digests[i], digests[j]);
    assert_int_equal(last_digest(adapted(adapted(open_fixture(QWEN3), plain_adapter(8), 2), renamed, 1)),
                     digests[COUNT(digests) - 1]);
}

CASE(ON_CPU, a_state_needs_the_adapters_that_it_was_saved_with)
{
    const char *folder = make_folder(), *path = text_of("%s/state", folder);
    struct session session =
        start(adapted(open_fixture(QWEN3), plain_adapter(4), 1), device, (struct setup){0});
    OK(voltaic_state_save(session.context, run_one(&session, fixture_tokens(20), 20, keeping())->request,
                          path, &error));
    stop(&session);

    voltaic_state_info info = {.size = sizeof info};
    session = START(QWEN3, device, 0);
    REFUSED(voltaic_state_load(session.context, path, NULL, &error), VOLTAIC_ERROR_FORMAT, "other adapters");
    stop(&session);
    for (int strength = 1; strength <= 2; strength++) {
        voltaic_model *model = open_fixture(QWEN3);
        REFUSED(voltaic_state_describe(model, path, &info, &error), VOLTAIC_ERROR_FORMAT, "other adapters");
        OK(add(model, plain_adapter(4), (float)strength));
        assert_int_equal(voltaic_state_describe(model, path, &info, NULL),
                         strength == 1 ? VOLTAIC_OK : VOLTAIC_ERROR_FORMAT);
        voltaic_model_close(model);
    }
    unlink(path);
    rmdir(folder);
}
