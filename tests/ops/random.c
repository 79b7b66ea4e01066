#include "tests/ops/random.h"

#include "kernels/noise.h"
#include "tests/ops/memory.h"

static uint64_t counter;

void seed_random(const char *text)
{
    for (counter = 0; *text; text++)
        counter = noise_mix(counter + (unsigned char)*text);
}

uint64_t random_bits(void)
{
    return noise_mix(counter++);
}

int random_below(int end)
{
    return (int)(random_bits() % (uint64_t)end);
}

float random_between(float low, float high)
{
    return low + (high - low) * (float)(random_bits() >> 40) * 0x1p-24F;
}

float normal_from_bits(uint64_t bits)
{
    int sum = (int)((bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48));
    return (float)(sum - 2 * 0xffff) * (1.7320508F / 0x10000);
}

float random_normal(void)
{
    return normal_from_bits(random_bits());
}

float *random_normals(size_t count, float deviation)
{
    float *values = HOST_ARRAY(float, count);
    for (size_t i = 0; i < count; i++)
        values[i] = deviation * random_normal();
    return values;
}

float *random_range(size_t count, float low, float high)
{
    float *values = HOST_ARRAY(float, count);
    for (size_t i = 0; i < count; i++)
        values[i] = random_between(low, high);
    return values;
}

int32_t *random_order(int count)
{
    int32_t *order = HOST_ARRAY(int32_t, count);
    for (int i = 0; i < count; i++) {
        int other = random_below(i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}
