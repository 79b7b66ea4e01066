/* A hybrid model of two layers, so small that each of a thousand trials can load and run it. */
#pragma once

enum { TINY_WIDTH = 32 };

void write_tiny_model(const char *path);
