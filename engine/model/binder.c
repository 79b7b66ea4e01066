#include "engine/model/binder.h"

#include <inttypes.h>
#include <stdio.h>

struct name name_of(int32_t layer, const char *stem, const char *suffix)
{
    struct name name;
    if (layer == NO_LAYER)
        snprintf(name.text, sizeof name.text, "%.60s%s", stem, suffix);
    else
        snprintf(name.text, sizeof name.text, "blk.%d.%s%s", layer, stem, suffix);
    return name;
}

bool has_tensor(const struct binder *binder, struct name name)
{
    return gguf_find_tensor(binder->file, name.text) != NULL;
}

void pass_over(struct binder *binder, struct name name)
{
    const struct gguf_tensor *tensor = gguf_find_tensor(binder->file, name.text);
    if (tensor && binder->is_bound)
        binder->is_bound[tensor - binder->file->tensors] = true;
}

/* ---- Single tensors ---- */

static int32_t count_matrices(struct binding wanted)
{
    return wanted.n_stacked ? wanted.n_stacked : 1;
}

/* The rows of the tensor for each of the matrices. */
static int64_t count_file_rows(struct binding wanted)
{
    struct row_order order = wanted.order;
    return order.period ? (int64_t)wanted.n_out / rows_of_a_group(order) * order.period : wanted.n_out;
}

static void check_shape(struct binder *binder, const struct gguf_tensor *tensor, struct name name,
                        struct binding wanted)
{
    const int64_t *shape = tensor->shape;
    int64_t n_in = wanted.n_in, n_out = count_file_rows(wanted);
    if (n_in == 1 && shape[1] == 1) /* a vector, whose values count as rows */
        n_in = n_out, n_out = 1;
    if (shape[0] == n_in && shape[1] == n_out && shape[2] == wanted.n_stacked && shape[3] == 1)
        return;
    if (wanted.n_stacked > 1 && shape[3] == 1)
        reject(binder, ERR_FORMAT,
               "%s has the shape [%" PRId64 ", %" PRId64 ", %" PRId64 "], expected [%" PRId64 ", %" PRId64
               ", %d]",
               name.text, shape[0], shape[1], shape[2], n_in, n_out, wanted.n_stacked);
    if (shape[2] != 1 || shape[3] != 1)
        reject(binder, ERR_FORMAT, "%s has %d dimensions, expected %d", name.text, tensor->rank,
               wanted.n_stacked > 1 ? 3 : 2);
    reject(binder, ERR_FORMAT,
           "%s has the shape [%" PRId64 ", %" PRId64 "], expected [%" PRId64 ", %" PRId64 "]", name.text,
           shape[0], shape[1], n_in, n_out);
}

static struct matrix place(struct binder *binder, struct upload upload)
{
    struct matrix *matrix = &upload.matrix;
    size_t bytes = upload.as_floats ? (size_t)matrix->n_in * matrix->n_out * sizeof(float)
                                    : binder->device->ops->matrix_bytes(matrix);
    matrix->data = arena_take(matrix->is_on_host ? &binder->host : &binder->arena,
                              upload.n_stacked * stack_pitch(bytes));
    upload.device = binder->device;
    if (binder->uploads)
        binder->uploads[binder->n_uploads] = upload;
    binder->n_uploads++;
    matrix->type = upload.as_floats ? TYPE_F32 : matrix->type;
    return *matrix;
}

struct matrix bind_matrix(struct binder *binder, struct name name, struct binding wanted)
{
    wanted.n_stacked = count_matrices(wanted);
    const struct gguf_tensor *tensor = gguf_find_tensor(binder->file, name.text);
    if (!tensor) {
        reject(binder, ERR_FORMAT, "the tensor %s is missing", name.text);
        return (struct matrix){0};
    }
    check_shape(binder, tensor, name, wanted);
    const struct type_info *type = type_info(tensor->type);
    if (!is_supported_type(tensor->type))
        reject(binder, ERR_UNSUPPORTED, "%s has a type that is not supported", name.text);
    else if (wanted.n_in % type->block_values)
        reject(binder, ERR_UNSUPPORTED, "%s cannot be cut between its %s blocks", name.text, type->name);
    if (binder->failure.status)
        return (struct matrix){0};

    struct upload upload = {
        .tensor = tensor,
        .order = wanted.order,
        .matrix = {NULL, (enum tensor_type)tensor->type, wanted.n_in, wanted.n_out, wanted.is_on_host},
        .n_stacked = wanted.is_flat ? 1 : wanted.n_stacked,
        .as_floats = wanted.as_floats,
        .gain = wanted.gain,
        .transposes = wanted.transposes};
    if (wanted.is_flat)
        upload.matrix.n_out *= wanted.n_stacked;
    if (wanted.transposes) {
        upload.matrix.n_in = wanted.order.runs[0];
        upload.matrix.n_out = wanted.n_out / wanted.order.runs[0] * wanted.n_in;
    }
    struct error refusal;
    if (!wanted.as_floats && binder->device->ops->check_matrix(&upload.matrix, &refusal))
        reject(binder, refusal.status, "%s: %s", name.text, refusal.message);
    pass_over(binder, name);
    return binder->failure.status ? (struct matrix){0} : place(binder, upload);
}

const float *bind_vector(struct binder *binder, int32_t layer, const char *name, int32_t length)
{
    return bind_matrix(binder, name_of(layer, name, ""), (struct binding){length, 1, .as_floats = true}).data;
}

const float *bind_optional(struct binder *binder, struct name name, int32_t length)
{
    return has_tensor(binder, name) ? bind_vector(binder, NO_LAYER, name.text, length) : NULL;
}

const float *bind_constant(struct binder *binder, float value, int32_t length)
{
    return place(binder, (struct upload){.matrix = {NULL, TYPE_F32, length, .n_out = 1},
                                         .n_stacked = 1,
                                         .as_floats = true,
                                         .gain = value})
        .data;
}

/* ---- Adapters ---- */

/* The binder is at the adapter's file. */
static void bind_term(struct binder *binder, const struct adapter *adapter, struct name weight,
                      struct binding wanted, bool is_table)
{
    struct name a = name_of(NO_LAYER, weight.text, ".lora_a"), b = name_of(NO_LAYER, weight.text, ".lora_b");
    const struct gguf_tensor *of_b = gguf_find_tensor(binder->file, b.text);
    int64_t rank = of_b ? of_b->shape[0] : 1;
    if (rank > wanted.n_in)
        reject(binder, ERR_FORMAT, "%s has the rank %" PRId64 ", but its matrix only %d columns", b.text,
               rank, wanted.n_in);
    struct binding second = {(int32_t)rank, is_table ? wanted.n_in : wanted.n_out, wanted.n_stacked,
                             .order = wanted.order};
    struct binding first = {is_table ? second.n_in : wanted.n_in, is_table ? wanted.n_out : second.n_in,
                            .n_stacked = wanted.n_stacked};
    struct low_rank term = {.b = bind_matrix(binder, b, second)};
    term.a = bind_matrix(binder, a, first);
    float factor = adapter->strength * (adapter->alpha != 0 ? adapter->alpha / (float)rank : 1);
    term.scale = bind_constant(binder, factor, count_matrices(wanted));
    if (binder->terms)
        binder->terms[binder->n_terms] = term;
    binder->n_terms++;
}

void bind_terms(struct binder *binder, struct product *product, struct name weight, struct binding wanted,
                bool is_table)
{
    const struct gguf *file = binder->file;
    bool *is_bound = binder->is_bound;
    if (binder->terms && !product->n_adapters)
        product->adapters = binder->terms + binder->n_terms;
    for (int32_t i = 0; i < binder->adapters.count && !binder->failure.status; i++) {
        const struct adapter *adapter = &binder->adapters.list[i];
        if (is_bound)
            binder->is_bound += binder->file->n_tensors;
        binder->file = &adapter->file;
        if (!has_tensor(binder, name_of(NO_LAYER, weight.text, ".lora_a")) &&
            !has_tensor(binder, name_of(NO_LAYER, weight.text, ".lora_b")))
            continue;
        bind_term(binder, adapter, weight, wanted, is_table);
        product->n_adapters++;
        const struct error cause = binder->failure;
        if (cause.status)
            error_set(&binder->failure, cause.status, "the adapter %s does not fit this model: %s",
                      adapter->path, cause.message);
    }
    binder->file = file;
    binder->is_bound = is_bound;
}

/* ---- Matrices with all that belongs to them ---- */

/* Weights, biases and adapters are each joined or not by themselves. */
struct linear bind_part(struct binder *binder, int32_t layer, struct stems stems, struct binding wanted)
{
    const char *stem[] = {stems.own ? stems.own : stems.joined, stems.joined ? stems.joined : stems.own};
    struct binding rows[] = {wanted, wanted};
    rows[1].order = stems.order;
    int first = stems.own ? 0 : 1, last = stems.joined ? 1 : 0;

    int i = has_tensor(binder, name_of(layer, stem[last], ".weight")) ? last : first;
    struct product product = {.weight = bind_matrix(binder, name_of(layer, stem[i], ".weight"), rows[i])};
    if (!wanted.has_no_scale)
        product.scale = bind_optional(binder, name_of(layer, stem[i], ".scale"), count_matrices(wanted));

    i = !wanted.n_stacked && has_tensor(binder, name_of(layer, stem[last], ".bias")) ? last : first;
    struct binding values = {1, wanted.n_out, .order = rows[i].order, .as_floats = true};
    if (!values.order.period)
        values = (struct binding){wanted.n_out, count_matrices(wanted), .as_floats = true};
    if (wanted.needs_bias || has_tensor(binder, name_of(layer, stem[i], ".bias")))
        product.bias = bind_matrix(binder, name_of(layer, stem[i], ".bias"), values).data;

    for (i = first; i <= last; i++)
        bind_terms(binder, &product, name_of(layer, stem[i], ".weight"), rows[i], false);
    return (struct linear){.product = product};
}

struct linear bind_linear(struct binder *binder, int32_t layer, const char *stem, int32_t n_in, int32_t n_out)
{
    return bind_part(binder, layer, (struct stems){.own = stem}, (struct binding){n_in, .n_out = n_out});
}

const float *bind_norm(struct binder *binder, int32_t layer, const char *name)
{
    return name ? bind_vector(binder, layer, name, binder->config->n_embedding) : NULL;
}

const float *bind_gained(struct binder *binder, struct name name, int32_t length, double gain)
{
    return bind_matrix(binder, name, (struct binding){length, 1, .as_floats = true, .gain = (float)gain})
        .data;
}

struct product bind_scaled(struct binder *binder, int32_t layer, const char *stem, struct binding wanted)
{
    struct product product = {.weight = bind_matrix(binder, name_of(layer, stem, ".weight"), wanted)};
    product.scale = bind_optional(binder, name_of(layer, stem, ".scale"), 1);
    return product;
}

void chain_matmul(struct binder *binder, struct linear *linear)
{
    if (binder->latest)
        binder->latest->successor = &linear->product.weight;
    binder->latest = linear;
}
