/* The trial's random numbers. Arrays last until it ends. */
#pragma once

#include <stddef.h>
#include <stdint.h>

void seed_random(const char *text);
uint64_t random_bits(void);
int random_below(int end);
float random_between(float low, float high);
float random_normal(void);
float normal_from_bits(uint64_t bits); /* nearly: mean 0, deviation 1, and never past 3.5 */

float *random_normals(size_t count, float deviation);
float *random_range(size_t count, float low, float high);
int32_t *random_order(int count); /* 0 to count − 1, shuffled */
