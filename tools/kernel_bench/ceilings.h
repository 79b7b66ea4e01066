/* The most that the first card can do with Volta's instructions. */
#pragma once

#include "gguf/error.h"

enum ceiling { CEILING_DP4A, CEILING_HFMA2, CEILING_FFMA, CEILING_READ, N_CEILINGS };

/* Operations a second, with a multiply and an add as two; for CEILING_READ, bytes a second. */
enum status measure_ceilings(double rates[N_CEILINGS], struct error *err);
