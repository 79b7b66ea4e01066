#include "tests/ops/compare.h"

#include "tests/ops/harness.h"

#include <math.h>
#include <stdio.h>

void compare(struct comparison *c, struct element element)
{
    c->n_compared++;
    if (element.got == element.want || (isnan(element.got) && isnan(element.want)))
        return;
    double error = fabs(element.got - element.want), ratio = error / element.bound;
    if (isnan(ratio))
        ratio = INFINITY;
    if (ratio > c->worst_ratio) {
        c->worst_ratio = ratio;
        c->worst = element;
    }
    if (ratio <= 1)
        return;
    for (int axis = 0; axis < MAX_AXES; axis++) {
        if (!c->n_wrong || element.at[axis] < c->lowest[axis])
            c->lowest[axis] = element.at[axis];
        if (!c->n_wrong || element.at[axis] > c->highest[axis])
            c->highest[axis] = element.at[axis];
    }
    if (c->n_wrong < LISTED_ERRORS)
        c->first[c->n_wrong] = element;
    c->n_wrong++;
    c->n_not_finite += !isfinite(element.got);
}

static void print_element(FILE *text, const struct comparison *c, const struct element *element)
{
    for (int axis = 0; axis < MAX_AXES && c->axes[axis]; axis++)
        fprintf(text, " %s %d", c->axes[axis], element->at[axis]);
    fprintf(text, ": got %.8g, wanted %.8g ± %.2g", element->got, element->want, element->bound);
}

void conclude(const struct comparison *c)
{
    EXPECT(c->n_compared, "%s: nothing was compared", c->name);
    note_margin(c->worst_ratio);
    if (!c->n_wrong)
        return;
    char report[1536] = "";
    FILE *text = fmemopen(report, sizeof report - 1, "w");
    if (!text)
        abandon_case("%s is wrong, and there is no memory to say how", c->name);
    fprintf(text, "%s: %zu of %zu wrong (%zu not finite), within", c->name, c->n_wrong, c->n_compared,
            c->n_not_finite);
    for (int axis = 0; axis < MAX_AXES && c->axes[axis]; axis++)
        fprintf(text, " %s %d..%d", c->axes[axis], c->lowest[axis], c->highest[axis]);
    fputs("; worst at", text);
    print_element(text, c, &c->worst);
    for (size_t i = 0; i < c->n_wrong && i < LISTED_ERRORS; i++) {
        fputs("\n   ", text);
        print_element(text, c, &c->first[i]);
    }
    fclose(text);
    report_wrong("%s", report);
}

void expect_same_bits(const char *name, const void *got, const void *want, size_t n_words)
{
    struct comparison c = {.name = name, .axes = {"word"}};
    for (size_t i = 0; i < n_words; i++)
        compare(&c, (struct element){{(int)i}, ((const uint32_t *)got)[i], ((const uint32_t *)want)[i], 0});
    conclude(&c);
}

double int8_rounding_variance(const double *values, int count)
{
    double greatest = 0;
    for (int i = 0; i < count; i++)
        if (fabs(values[i]) > greatest)
            greatest = fabs(values[i]);
    return greatest * greatest / (127.0 * 127 * 12);
}
