/* What rope_store writes to a page must be, in the plain form, what GGUF's blocks decode to. */
#include "kernels/kv_blocks.h"
#include "tests/ops/compare.h"
#include "tests/ops/harness.h"
#include "tests/ops/memory.h"
#include "tests/ops/random.h"
#include "tests/ops/steps.h"

#include <string.h>

enum { N_KV_HEADS = 3, BLOCK_VALUES = 32 };

/* The type holds these exactly: whole codes, with the least among them, times a block's power of two. */
static const float *exact_values(enum tensor_type type, int count)
{
    int least = type == TYPE_Q4_0 ? -8 : -127, n_codes = type == TYPE_Q4_0 ? 16 : 255;
    float *values = HOST_ARRAY(float, count);
    for (float *block = values; block < values + count; block += BLOCK_VALUES) {
        float scale = (float)(1 << random_below(6)) / (random_below(2) ? 64 : -64);
        for (int i = 0; i < BLOCK_VALUES; i++)
            block[i] = (float)(least + random_below(n_codes)) * scale;
        block[random_below(BLOCK_VALUES)] = (float)least * scale;
    }
    return values;
}

/* The input that leaves `stored` in the cache. */
static const void *input_for(const float *stored, enum tensor_type type, int head_size, int count)
{
    float *heads = memcpy(HOST_ARRAY(float, count), stored, count * sizeof(float));
    for (int first = 0; is_spread(type) && first < count; first += head_size)
        hadamard(heads + first, head_size);
    return device_input(heads, count * sizeof(float));
}

static void check_page(struct page_conversion conversion, const char *pages, int32_t page, const float *want)
{
    enum tensor_type type = conversion.holds_values ? conversion.shape.value_type : conversion.shape.key_type;
    size_t bytes = kv_page_bytes(&conversion.shape, type);
    int width = conversion.shape.n_kv_heads * key_size(&conversion.shape);
    const void *stored = conversion.native = read_device(pages + page * bytes, bytes);
    conversion.plain = host_zeros(bytes);
    conversion.to_plain = true;
    tested.ops->convert_page(&conversion);

    float *got = HOST_ARRAY(float, PAGE_TOKENS *width);
    decode_blocks(got, type, conversion.plain, (size_t)PAGE_TOKENS * width);
    struct comparison c = {.name = conversion.holds_values ? "values" : "keys", .axes = {"token", "column"}};
    for (int i = 0; i < PAGE_TOKENS * width; i++)
        compare(&c, (struct element){{i / width, i % width}, got[i], want[i], 0});
    conclude(&c);

    conversion.native = host_zeros(bytes);
    conversion.to_plain = false;
    tested.ops->convert_page(&conversion);
    EXPECT(memcmp(conversion.native, stored, bytes) == 0, "the %s did not come back as they were", c.name);
}

static void try_page(struct attention_shape shape)
{
    static const struct step_plan plan = {.spans = {{PAGE_TOKENS, 0, 0}}};
    begin_trial("heads of %d, K %s, V %s", key_size(&shape), type_info(shape.key_type)->name,
                type_info(shape.value_type)->name);
    struct test_pages pages = assign_pages(&plan, 0);
    struct test_step step = new_step(shape_of(&plan, 0));
    plan_step(&step, &plan);
    send_step(&step);
    int count = PAGE_TOKENS * shape.n_kv_heads * key_size(&shape);
    const float *keys = exact_values(shape.key_type, count), *values = exact_values(shape.value_type, count);
    struct rope_store_op op = {
        .k = input_for(keys, shape.key_type, key_size(&shape), count),
        .v = input_for(values, shape.value_type, key_size(&shape), count),
        .shape = shape,
        .cache = {device_output("keys", pages.n_pages * kv_page_bytes(&shape, shape.key_type)),
                  device_output("values", pages.n_pages * kv_page_bytes(&shape, shape.value_type)),
                  pages.device},
        .step = step.device};
    tested.ops->rope_store(tested.queue, &op);
    check_page((struct page_conversion){.shape = shape}, op.cache.keys, pages.host.entries[0], keys);
    if (!shape.tail_size)
        check_page((struct page_conversion){.shape = shape, .holds_values = true}, op.cache.values,
                   pages.host.entries[0], values);
}

static void test_head_size(int head_size)
{
    try_page((struct attention_shape){0, N_KV_HEADS, head_size, false, TYPE_F16, .value_type = TYPE_Q8_0});
    try_page((struct attention_shape){0, N_KV_HEADS, head_size, false, TYPE_Q8_0, .value_type = TYPE_Q4_0});
    try_page((struct attention_shape){0, N_KV_HEADS, head_size, false, TYPE_Q4_0, .value_type = TYPE_F16});
}

static void test_latent(int type)
{
    try_page((struct attention_shape){0, 1, 256, false, type, type, 64});
    try_page((struct attention_shape){0, 1, 512, false, type, type, 64});
}

void add_plain_page_cases(void)
{
    static const enum tensor_type types[] = {TYPE_F16, TYPE_Q8_0, TYPE_Q4_0};
    for (int i = 0; i < COUNT(types); i++)
        add_case(ON_BOTH, test_latent, types[i], "plain_page/latent_%s", type_info(types[i])->name);
    for (int head_size = 64; head_size <= 512; head_size *= 2)
        add_case(ON_BOTH, test_head_size, head_size, "plain_page/D%d", head_size);
}
