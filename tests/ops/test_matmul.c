#include "tests/ops/harness.h"
#include "tests/ops/matmul_trial.h"
#include "tests/ops/weights.h"

static const int32_t row_counts[] = {1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 33, 64, 65, 130, 512};

/* Enough outputs for a card to take its tiled kernel over its matrix-vector one, and no multiple of 32. */
static int32_t card_filling_outputs(int32_t max_rows)
{
    return 9000 / ((max_rows + 15) / 16) / 32 * 32 + 45;
}

/* A width that ends in the middle of 256 columns, if the type allows. */
static int32_t ragged_width(enum tensor_type type)
{
    int32_t block = type_info(type)->block_values;
    return block == 1 ? 172 : block == 32 ? 576 : odd_blocks_from(type, 576);
}

/* For quantized weights, which round their input, also tries one that rounds without loss. */
static void try_shape(enum tensor_type type, int32_t n_rows, int32_t padding_rows, int32_t width,
                      int32_t n_out)
{
    struct matmul_plan plan = {{.n_rows = n_rows, .padding_rows = padding_rows, .width = width},
                               .products = {{.type = type, .n_out = n_out}}};
    try_matmul(plan);
    plan.input.activations = WHOLE_NUMBERS;
    if (is_quantized(type))
        try_matmul(plan);
}

static void test_few_outputs(int type)
{
    static const int32_t outputs[] = {77, 1, 32, 31, 33, 130, 48};
    for (int i = 0; i < COUNT(row_counts); i++)
        try_shape(type, row_counts[i], 0, ragged_width(type), outputs[i % COUNT(outputs)]);
}

static void test_padding(int type)
{
    static const int32_t counts[][2] = {{0, 1}, {1, 2}, {3, 4}, {5, 8}, {1, 16}, {9, 16}, {0, 64}, {17, 64}};
    for (int i = 0; i < COUNT(counts); i++)
        try_shape(type, counts[i][0], counts[i][1] - counts[i][0], ragged_width(type), 70);
}

static void test_widths(int type)
{
    static const int32_t widths[] = {1, 7, 32, 64, 96, 172, 256, 288, 512, 1280, 2304, 4096};
    static const int32_t rows[] = {1, 4, 18, 1, 7};
    for (int i = 0; i < COUNT(widths); i++)
        if (widths[i] % type_info(type)->block_values == 0)
            try_shape(type, rows[i % COUNT(rows)], 0, widths[i], 67);
}

static void test_tiles(int type)
{
    try_shape(type, 17, 0, is_quantized(type) ? odd_blocks_from(type, 96) : 96, card_filling_outputs(17));
    try_shape(type, 100, 28, ragged_width(type), card_filling_outputs(128));
}

static void test_many_outputs(int type)
{
    for (int i = 0; i < COUNT(row_counts); i++) {
        int32_t padding_rows = i % 4 == 3 ? row_counts[i] : 0;
        try_shape(type, row_counts[i], padding_rows, ragged_width(type),
                  card_filling_outputs(row_counts[i] + padding_rows));
    }
    try_shape(type, 0, 64, ragged_width(type), card_filling_outputs(64));
}

static void test_long_rows(int type)
{
    try_shape(type, 1, 0, 17408, 300);
    try_shape(type, 5, 3, 12288, 70);
    try_shape(type, 1, 0, 10240, 4);
    try_shape(type, 3, 1, 10240, 4);
    try_shape(type, 130, 0, 17408, tested.device->is_card ? card_filling_outputs(130) : 45);
}

/* The shapes where a card's choice of tiles and splits is the one that users get. */
static void test_model_shapes(int type)
{
    static const int32_t shapes[][3] = {{1, 4096, 12288},  {8, 12288, 4096},  {32, 4096, 4096},
                                        {64, 4096, 12288}, {512, 4096, 4096}, {2, 1024, 248320}};
    for (int i = 0; i < COUNT(shapes); i++)
        try_matmul((struct matmul_plan){
            {.n_rows = shapes[i][0], .width = shapes[i][1], .activations = WHOLE_NUMBERS},
            .products = {{.type = type, .n_out = shapes[i][2], .accumulate = i % 2}}});
}

static void try_options(enum tensor_type type, int32_t n_rows, int32_t n_out)
{
    int32_t width = ragged_width(type), headed = type_info(type)->block_values == 256 ? 512 : 384;
    const struct matmul_plan plans[] = {
        {{.width = width, .norm_width = width}, .products = {{.bias = true}}},
        {{.width = width, .gated = true}, .products = {{.accumulate = true}}},
        {{.width = width, .gated = true, .activation = ACTIVATION_GELU}, .products = {{.bias = false}}},
        {{.width = headed, .norm_width = 128, .gated = true},
         .products = {{.bias = true, .accumulate = true}}},
        {{.width = width, .norm_width = width, .picked = true}, .products = {{.bias = false}}},
        {{.width = width, .picked = true, .activations = WHOLE_NUMBERS},
         .products = {{.bias = true, .accumulate = true}}},
        {{.width = 2304, .norm_width = 2304, .gated = true, .picked = true}, .products = {{.bias = false}}},
        {{.width = width, .norm_width = width, .x_gap = 12}, .products = {{.bias = true, .scaled = true}}},
        {{.width = width, .x_gap = 4, .activations = WHOLE_NUMBERS},
         .products = {{.bias = true, .accumulate = true, .scaled = true}}},
        {{.width = width, .gated = true, .activation = ACTIVATION_SIGMOID, .gate_gap = 20},
         .products = {{.scaled = true}}},
        {{.width = width, .gated = true, .activation = ACTIVATION_CLAMPED, .x_gap = 32, .gate_gap = 8},
         .products = {{.bias = false}}},
    };
    for (int i = 0; i < COUNT(plans); i++) {
        struct matmul_plan plan = plans[i];
        plan.input.n_rows = n_rows;
        plan.input.padding_rows = i % 2;
        plan.products[0].type = type;
        plan.products[0].n_out = n_out;
        try_matmul(plan);
    }
}

static void test_options(int type)
{
    try_options(type, 1, 45);
    try_options(type, 3, 70);
    try_options(type, 20, 70);
}

static void test_tiled_options(int type)
{
    try_options(type, 70, card_filling_outputs(70));
    if (!is_quantized(type) && tested.device->is_card) /* it then has a large tile for each SM */
        try_options(type, 70, 32 * tested.device->n_cores + 45);
}

static void try_extremes(enum tensor_type type, int32_t n_rows, int32_t n_out)
{
    for (enum activations activations = NEAR_1E5; activations <= WITH_NAN; activations++) {
        int32_t width = ragged_width(type);
        bool normed = (activations + n_rows) % 2 && activations != NEAR_1E5;
        try_matmul((struct matmul_plan){
            {.n_rows = n_rows, .width = width, .norm_width = normed ? width : 0, .activations = activations},
            .products = {{.type = type, .n_out = n_out}}});
    }
    if (!is_quantized(type))
        try_matmul(
            (struct matmul_plan){{.n_rows = n_rows, .width = 256},
                                 .products = {{.type = type, .n_out = n_out, .extreme_weights = true}}});
}

static void test_extremes(int type)
{
    try_extremes(type, 1, 45);
    try_extremes(type, 4, 45);
    try_extremes(type, 17, 70);
}

static void test_tiled_extremes(int type)
{
    static const int32_t rows[] = {63, 64, 65, 512};
    for (int i = 0; i < COUNT(rows); i++)
        try_extremes(type, rows[i], card_filling_outputs(rows[i]));
}

static void try_mixed_types(int32_t n_rows, int32_t n_out)
{
    for (int first = 0; first < COUNT(tensor_types); first++) {
        struct matmul_plan plan = {.input = {.n_rows = n_rows, .padding_rows = first % 2, .width = 512}};
        if (first % 3)
            plan.input.activations = WHOLE_NUMBERS;
        else
            plan.input.norm_width = plan.input.width;
        /* Small products go beside large ones, as DeltaNet's do. */
        const int32_t outputs[MAX_PRODUCTS] = {n_out, 32, n_out + 19, 5};
        for (int i = 0; i < (first % 4 == 3 ? 2 + first / 4 % 2 : MAX_PRODUCTS); i++)
            plan.products[i] = (struct product_plan){
                .type = tensor_types[(first + i * (1 + first % 2 * 3)) % COUNT(tensor_types)],
                .n_out = outputs[i],
                .bias = (first + i) % 2,
                .accumulate = (first + i) % 3 == 0,
                .scaled = (first / 2 + i) % 3 == 0,
                .is_late = tested.device->is_card && i == first % 5,
            };
        try_matmul(plan);
    }
    try_matmul((struct matmul_plan){{.n_rows = n_rows, .width = 512, .norm_width = 512}, /* as a router's */
                                    .products = {{.type = TYPE_F32, .n_out = n_out},
                                                 {.type = TYPE_F32, .n_out = 1},
                                                 {.type = TYPE_Q8_0, .n_out = 32},
                                                 {.type = TYPE_F32, .n_out = 9, .bias = true}}});
    try_matmul((struct matmul_plan){
        {.n_rows = n_rows, .width = 512, .activations = WHOLE_NUMBERS},
        .products = {{.type = TYPE_Q4_K, .n_out = n_out}, {.type = TYPE_Q4_K, .n_out = n_out}}});
}

static void test_mixed_types(int n_rows)
{
    try_mixed_types(n_rows, 77);
}

static void test_tiled_mixed_types(int n_rows)
{
    try_mixed_types(n_rows, card_filling_outputs(n_rows));
}

/* With so few outputs, a card's blocks share the tiles of a long row. */
static void test_scaled_long_rows(int type)
{
    try_matmul((struct matmul_plan){{.n_rows = 20, .width = 8192, .activations = WHOLE_NUMBERS},
                                    .products = {{type, 600, .bias = true, .scaled = true}}});
    if (!is_quantized(type))
        try_matmul((struct matmul_plan){{.n_rows = 20, .width = 256},
                                        .products = {{type, 70, .extreme_weights = true, .scaled = true}}});
}

static void test_adapters(int adapter_type)
{
    static const int32_t rows[] = {1, 3, 8, 20, 130};
    const struct input_plan inputs[] = {
        {.width = 512, .activations = WHOLE_NUMBERS},
        {.width = 512, .norm_width = 512, .picked = true, .padding_rows = 1},
        {.width = 768, .gated = true},
    };
    for (int i = 0; i < COUNT(rows) * COUNT(inputs); i++) {
        struct matmul_plan plan = {
            inputs[i % COUNT(inputs)],
            {{TYPE_Q4_K, 300, .bias = true, .is_late = tested.device->is_card && i % 2, .adapted = true},
             {TYPE_Q8_0, 32, .scaled = true},
             {TYPE_F16, 45, .accumulate = true, .scaled = true, .adapted = true}},
            .adapter_type = adapter_type};
        plan.input.n_rows = rows[i / COUNT(inputs)];
        try_matmul(plan);
    }
}

/* As latent attention's queries go in, and as its results come out. */
static void test_heads(int type)
{
    static const int32_t rows[][2] = {{1, 0}, {8, 0}, {3, 1}, {9, 0}, {100, 28}};
    static const int32_t shapes[][3] = {{3, 128, 256}, {5, 192, 128}, {2, 512, 384}}; /* heads, in, out */
    for (int i = 0; i < COUNT(rows) * COUNT(shapes); i++) {
        const int32_t *counts = rows[i / COUNT(shapes)], *shape = shapes[i % COUNT(shapes)];
        if (shape[1] % type_info(type)->block_values == 0)
            try_matmul((struct matmul_plan){
                {counts[0], counts[1], shape[0] * shape[1], .activations = WHOLE_NUMBERS},
                {{type, shape[0] * shape[2], .scaled = i % 2}},
                .n_heads = shape[0]});
    }
}

static void test_model_heads(int type)
{
    for (int32_t n_rows = 1; n_rows <= 512; n_rows *= 8) {
        try_matmul(
            (struct matmul_plan){{n_rows, .width = 20 * 192}, {{type, .n_out = 20 * 512}}, .n_heads = 20});
        try_matmul(
            (struct matmul_plan){{n_rows, .width = 128 * 512}, {{type, .n_out = 128 * 128}}, .n_heads = 128});
    }
}

static void test_many_rows(int type)
{
    try_shape(type, 66000, 1, 32, 70);
}

void add_matmul_cases(void)
{
    for (int i = 0; i < COUNT(tensor_types); i++) {
        enum tensor_type type = tensor_types[i];
        const char *name = type_info(type)->name;
        add_case(ON_BOTH, test_few_outputs, type, "matmul/%s/rows", name);
        add_case(ON_BOTH, test_padding, type, "matmul/%s/padding", name);
        add_case(ON_BOTH, test_widths, type, "matmul/%s/widths", name);
        add_case(ON_BOTH, test_tiles, type, "matmul/%s/tiles", name);
        add_case(ON_BOTH, test_options, type, "matmul/%s/options", name);
        add_case(ON_BOTH, test_extremes, type, "matmul/%s/extremes", name);
        add_case(ON_BOTH, test_many_outputs, type, "matmul/%s/large_rows", name);
        add_case(ON_BOTH, test_long_rows, type, "matmul/%s/large_widths", name);
        add_case(ON_BOTH, test_tiled_options, type, "matmul/%s/large_options", name);
        add_case(ON_BOTH, test_tiled_extremes, type, "matmul/%s/large_extremes", name);
        add_case(ON_BOTH, test_heads, type, "matmul_by_heads/%s", name);
    }
    static const enum tensor_type some_types[] = {TYPE_F32, TYPE_F16, TYPE_BF16, TYPE_Q8_0};
    for (int i = 0; i < COUNT(some_types); i++) {
        const char *name = type_info(some_types[i])->name;
        add_case(ON_BOTH, test_adapters, some_types[i], "matmul/%s/adapters", name);
        add_case(ON_BOTH, test_scaled_long_rows, some_types[i], "matmul/%s/scaled_long_rows", name);
        add_case(ON_CARD, test_model_heads, some_types[i], "matmul_by_heads/%s/large_models", name);
    }
    add_case(ON_CARD, test_model_shapes, TYPE_Q4_K, "matmul/Q4_K/large_model_shapes");
    add_case(ON_CARD, test_model_shapes, TYPE_Q6_K, "matmul/Q6_K/large_model_shapes");
    add_case(ON_BOTH, test_many_rows, TYPE_Q8_0, "matmul/Q8_0/large_66000_rows");
    add_case(ON_BOTH, test_many_rows, TYPE_F16, "matmul/F16/large_66000_rows");
    static const int32_t rows[] = {1, 3, 8, 20};
    for (int i = 0; i < COUNT(rows); i++)
        add_case(ON_BOTH, test_mixed_types, rows[i], "matmul/mixed/rows_%d", rows[i]);
    add_case(ON_BOTH, test_tiled_mixed_types, 70, "matmul/mixed/large_rows_70");
}
