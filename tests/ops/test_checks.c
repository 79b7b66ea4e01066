/* A back end refuses, by name, the shapes that it has no kernel for. */
#include "tests/ops/harness.h"

#include <string.h>

static void expect_refusal(enum status status, const struct error *err, const char *named)
{
    EXPECT(status == ERR_UNSUPPORTED, "the status is %d, not ERR_UNSUPPORTED", status);
    EXPECT(!status || strstr(err->message, named), "\"%s\" does not name %s", err->message, named);
}

static void refuse_attention(struct attention_shape shape, const char *named)
{
    begin_trial("heads %d/%d of %d, K %s, V %s", shape.n_heads, shape.n_kv_heads, shape.head_size,
                type_info(shape.key_type)->name, type_info(shape.value_type)->name);
    struct error err;
    expect_refusal(tested.ops->check_attention(&shape, &err), &err, named);
}

static void test_attention(int unused)
{
    (void)unused;
    refuse_attention((struct attention_shape){8, 2, 80, false, TYPE_Q8_0, .value_type = TYPE_F16}, "80");
    refuse_attention((struct attention_shape){8, 2, 80, false, TYPE_F16, .value_type = TYPE_Q8_0}, "80");
    if (tested.device->is_card) {
        refuse_attention((struct attention_shape){8, 4, 8, false, TYPE_F16, .value_type = TYPE_F16}, "8");
        refuse_attention((struct attention_shape){8, 2, 96, false, TYPE_F16, .value_type = TYPE_F16}, "96");
        refuse_attention((struct attention_shape){8, 2, 1024, false, TYPE_F16, .value_type = TYPE_F16},
                         "1024");
        refuse_attention((struct attention_shape){8, 2, 512, true, TYPE_F16, .value_type = TYPE_F16},
                         "gated");
        refuse_attention((struct attention_shape){8, 1, 128, false, TYPE_F16, TYPE_F16, 64}, "128 + 64");
        refuse_attention((struct attention_shape){8, 1, 256, false, TYPE_F16, TYPE_F16, 32}, "256 + 32");
    } else {
        refuse_attention((struct attention_shape){7, 2, 64, false, TYPE_F16, .value_type = TYPE_F16}, "7");
        refuse_attention((struct attention_shape){8, 2, 64, false, TYPE_Q5_0, .value_type = TYPE_F16},
                         "F16, Q8_0 or Q4_0");
    }
}

static void refuse_sparsity(int32_t head_size, struct attention_shape index, struct sparsity sparsity,
                            const char *named)
{
    begin_trial("heads of %d, an indexer of %d of %d, %d blocks of %d", head_size, index.n_heads,
                index.head_size, sparsity.n_chosen, sparsity.block_size);
    struct error err;
    expect_refusal(tested.ops->check_sparsity(&(struct attention_shape){24, 2, .head_size = head_size},
                                              &index, sparsity, &err),
                   &err, named);
}

static void test_sparsity(int unused)
{
    (void)unused;
    const struct attention_shape index = {4, 1, .head_size = 128};
    refuse_sparsity(256, index, (struct sparsity){3, 512}, "blocks of");
    if (tested.device->is_card) {
        refuse_sparsity(128, index, (struct sparsity){4, 512}, "heads of 256");
        refuse_sparsity(256, (struct attention_shape){16, 1, .head_size = 128}, (struct sparsity){4, 512},
                        "4 heads");
        refuse_sparsity(256, (struct attention_shape){4, 1, .head_size = 256}, (struct sparsity){4, 512},
                        "heads of 128");
    } else {
        refuse_sparsity(256, index, (struct sparsity){4, 0}, "0 blocks");
    }
}

static void test_delta_net(int head_size)
{
    struct error err;
    begin_trial("heads of %d", head_size);
    expect_refusal(tested.ops->check_delta_net(&(struct delta_shape){2, 4, .head_size = head_size}, &err),
                   &err, head_size ? "32" : "0");
}

static void test_matrix(int unused)
{
    (void)unused;
    const enum tensor_type tq2_0 = (enum tensor_type)35;
    struct error err;
    begin_trial("TQ2_0");
    expect_refusal(tested.ops->check_matrix(&(struct matrix){.type = tq2_0, .n_in = 256, .n_out = 32}, &err),
                   &err, "TQ2_0");
    begin_trial("rows that end within a block");
    expect_refusal(
        tested.ops->check_matrix(&(struct matrix){.type = TYPE_Q4_K, .n_in = 576, .n_out = 32}, &err), &err,
        "576");
}

/* An engine sizes one scratch buffer by its largest step. */
static void test_scratch(int unused)
{
    (void)unused;
    const struct op_table *ops = tested.ops;
    for (int32_t size = 64; size <= 256; size *= 2) {
        begin_trial("heads of %d", size);
        struct attention_shape shape = {16, 4, size, false, TYPE_F16, .value_type = TYPE_F16};
        for (int32_t n = 1; n < 2048; n++) {
            struct experts_shape experts = {size, 8, 2048, 512};
            EXPECT(ops->experts_scratch_bytes(&experts, n) <= ops->experts_scratch_bytes(&experts, n + 1),
                   "experts need more scratch for %d rows than for %d", n, n + 1);
            EXPECT(ops->attention_scratch_bytes(tested.device, &shape, n) <=
                       ops->attention_scratch_bytes(tested.device, &shape, n + 1),
                   "attention needs more scratch for %d rows than for %d", n, n + 1);
            EXPECT(ops->index_scratch_bytes(n, 1000 * size) <= ops->index_scratch_bytes(n + 1, 1000 * size) &&
                       ops->index_scratch_bytes(size, 1024 * n) <=
                           ops->index_scratch_bytes(size, 1024 * n + 1024),
                   "the indexer's scratch shrinks after %d rows or thousands of blocks", n);
            EXPECT(ops->matmul_scratch_bytes(n, 9 * size) <= ops->matmul_scratch_bytes(n + 1, 9 * size) &&
                       ops->matmul_scratch_bytes(size, 32 * n) <=
                           ops->matmul_scratch_bytes(size, 32 * n + 32),
                   "matmul's scratch shrinks after %d rows or blocks", n);
            EXPECT(ops->sample_scratch_bytes(n, n, 1000 * size) <=
                           ops->sample_scratch_bytes(n, n + 1, 1000 * size) &&
                       ops->sample_scratch_bytes(n, 2048, 1000 * size) <=
                           ops->sample_scratch_bytes(n + 1, 2048, 1000 * size),
                   "sampling's scratch shrinks after %d outputs or spans", n);
        }
    }
}

void add_check_cases(void)
{
    add_case(ON_BOTH, test_attention, 0, "checks/attention");
    add_case(ON_BOTH, test_sparsity, 0, "checks/sparsity");
    add_case(ON_CPU, test_delta_net, 0, "checks/delta_net");
    add_case(ON_CARD, test_delta_net, 32, "checks/delta_net");
    add_case(ON_CPU, test_matrix, 0, "checks/matrix");
    add_case(ON_BOTH, test_scratch, 0, "checks/scratch");
}
