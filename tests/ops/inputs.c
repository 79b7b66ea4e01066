#include "tests/ops/inputs.h"

#include "tests/ops/memory.h"
#include "tests/ops/random.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static const float EPSILON = 1e-5F;

static void make_whole_numbers(float *x, const struct input_plan *plan)
{
    float unit = 1;
    for (int i = 0; i < plan->width; i++) {
        if (i % plan->scale_width == 0)
            unit = ldexpf(1, random_below(3) - 6);
        x[i] = unit * (float)(random_below(255) - 127);
        if (i % 32 == 31)
            x[i - random_below(32)] = unit * (random_below(2) ? 127.0F : -127.0F);
    }
}

/* Makes some values and gates pass the clamps. */
static float gain_for(const struct input_plan *plan)
{
    return plan->gated && plan->activation == ACTIVATION_CLAMPED ? 3 : 1;
}

static void make_pattern(float *x, const struct input_plan *plan, int pattern)
{
    if (plan->activations == WHOLE_NUMBERS) {
        make_whole_numbers(x, plan);
        return;
    }
    /* Some rows are small enough for epsilon to matter. */
    float row_size = plan->activations == NEAR_1E5 ? 1e5F : pattern % 4 == 3 ? 3e-3F : 1, size = 1;
    for (int i = 0; i < plan->width; i++) {
        if (i % 32 == 0)
            size = gain_for(plan) * row_size * random_between(0.5F, 1.5F);
        bool is_zero = plan->activations == WITH_ZEROS && (pattern % 3 == 0 || (pattern + i / 256) % 3 == 0);
        x[i] = is_zero ? 0 : size * random_normal();
    }
    for (int i = 0; plan->activations == WITH_OUTLIERS && i < 2; i++)
        x[random_below(plan->width)] = random_between(0.9e5F, 1.1e5F) * (i ? -1.0F : 1.0F);
    if (plan->activations == WITH_NAN && pattern % 3 == 0)
        x[random_below(plan->width)] = NAN;
}

double *widened(const float *x, int width)
{
    double *values = HOST_ARRAY(double, width);
    for (int i = 0; i < width; i++)
        values[i] = x[i];
    return values;
}

const double *oracle_rms(const double *x, const float *weights, int width, double epsilon)
{
    double *out = HOST_ARRAY(double, width), squares = 0;
    for (int i = 0; i < width; i++)
        squares += x[i] * x[i];
    for (int i = 0; i < width; i++)
        out[i] = x[i] * weights[i] / sqrt(squares / width + epsilon);
    return out;
}

double oracle_activation(double value, double gate, enum activation activation)
{
    switch (activation) {
    case ACTIVATION_SILU:
        return value * gate / (1 + exp(-gate));
    case ACTIVATION_GELU:
        return value * gate / (1 + exp(-2 * sqrt(2 / M_PI) * (gate + 0.044715 * pow(gate, 3))));
    case ACTIVATION_SIGMOID:
        return value / (1 + exp(-gate));
    default:
        value = value > 7 ? 7 : value < -7 ? -7 : value;
        gate = gate > 7 ? 7 : gate;
        return (value + 1) * gate / (1 + exp(-1.702 * gate));
    }
}

static void form(double *out, const float *x, const float *norm, const float *gate,
                 const struct input_plan *plan)
{
    for (int i = 0; i < plan->width; i++)
        out[i] = x[i];
    for (int first = 0; plan->norm_width && first < plan->width; first += plan->norm_width)
        memcpy(out + first, oracle_rms(out + first, norm, plan->norm_width, EPSILON),
               plan->norm_width * sizeof *out);
    for (int i = 0; plan->gated && i < plan->width; i++)
        out[i] = oracle_activation(out[i], gate[i], plan->activation);
}

/* Row r of the trial goes to places[r], or to r. The other rows, and the gaps, hold NaN. */
static float *spread_rows(const float *patterns, const struct test_input *t, const struct input_plan *plan,
                          const int32_t *places, size_t n_places, size_t gap)
{
    size_t width = plan->width, pitch = width + gap;
    float *rows = host_zeros(n_places * pitch * sizeof(float));
    for (size_t i = 0; i < n_places * pitch; i++)
        rows[i] = NAN;
    for (int r = 0; r < plan->n_rows; r++)
        memcpy(rows + (places ? places[r] : r) * pitch, patterns + t->pattern_of[r] * width,
               width * sizeof(float));
    return device_input(rows, (n_places * pitch - gap) * sizeof(float));
}

static const struct step_output *make_picks(const int32_t *places, const struct input_plan *plan)
{
    int max_rows = plan->n_rows + plan->padding_rows;
    struct step_output *picks = HOST_ARRAY(struct step_output, max_rows);
    for (int r = 0; r < max_rows; r++)
        picks[r].row = r < plan->n_rows ? places[r] : INT32_MAX;
    return device_input(picks, max_rows * sizeof *picks);
}

struct test_input random_input(const struct input_plan *plan)
{
    size_t width = plan->width;
    int max_rows = plan->n_rows + plan->padding_rows, x_rows = plan->picked ? max_rows + 5 : max_rows;
    struct test_input t = {
        .n_patterns = plan->n_rows < INPUT_PATTERNS ? plan->n_rows : INPUT_PATTERNS,
        .pattern_of = HOST_ARRAY(int, plan->n_rows),
    };
    for (int r = 0; r < plan->n_rows; r++)
        t.pattern_of[r] = r < t.n_patterns ? r : random_below(t.n_patterns);

    size_t n_values = t.n_patterns * width;
    float gain = gain_for(plan);
    float *x = HOST_ARRAY(float, n_values), *gate = random_normals(plan->gated ? n_values : 0, 2 * gain);
    float *norm = random_range(plan->norm_width, 0.5F * gain, 1.5F * gain);
    t.formed = HOST_ARRAY(double, n_values);
    for (int p = 0; p < t.n_patterns; p++) {
        make_pattern(x + p * width, plan, p);
        if (plan->gated && p % 4 == 2) /* where exp overflows */
            gate[p * width + random_below(plan->width)] = p % 8 == 2 ? -200 : 200;
        form(t.formed + p * width, x + p * width, norm, plan->gated ? gate + p * width : NULL, plan);
    }

    const int32_t *places = plan->picked ? random_order(x_rows) : NULL;
    t.input = (struct input){
        .x = spread_rows(x, &t, plan, places, x_rows, plan->x_gap),
        .picks = places ? make_picks(places, plan) : NULL,
        .norm = plan->norm_width ? device_input(norm, plan->norm_width * sizeof(float)) : NULL,
        .gate = plan->gated ? spread_rows(gate, &t, plan, NULL, max_rows, plan->gate_gap) : NULL,
        .activation = plan->activation,
        .x_gap = plan->x_gap,
        .gate_gap = plan->gate_gap,
        .width = plan->width,
        .norm_width = plan->norm_width,
        .epsilon = EPSILON,
        .max_rows = max_rows,
        .n_rows = device_input(&plan->n_rows, sizeof(int32_t)),
    };
    return t;
}

const char *describe_input(const struct input_plan *plan)
{
    static const char *const names[] = {"ordinary", "whole numbers", "near 1e5", "outliers", "zeros", "NaN"};
    static const char *const gates[] = {", gate", ", GELU", ", sigmoid", ", clamped"};
    static char text[128];
    snprintf(text, sizeof text, "rows %d of %d, width %d, norm %d%s%s%s, %s", plan->n_rows,
             plan->n_rows + plan->padding_rows, plan->width, plan->norm_width,
             plan->gated ? gates[plan->activation] : "", plan->picked ? ", picks" : "",
             plan->x_gap || plan->gate_gap ? ", gaps" : "", names[plan->activations]);
    return text;
}
