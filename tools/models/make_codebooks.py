#!/usr/bin/env python3
"""Prints gguf/codebooks.h, from the tables in the `gguf` package."""

import textwrap

import numpy as np
from gguf import quants

OPENING = """\
/* Constants of ggml's formats (MIT licence, © The ggml authors), written by tools/models/make_codebooks.py.
 *
 * An IQ3 entry is four magnitudes, a byte each. Any other is eight nibbles, each of which picks one of three
 * levels: 8, 25 or 43 for IQ2, and -1, 0 or 1 for IQ1. The first value is the lowest.
 * The file that includes this one defines CODEBOOK, their storage and type. */
#pragma once

/* clang-format off */"""


def entries(name: str) -> list[int]:
    quantization = getattr(quants, name)
    quantization.init_grid()
    grid = quantization.grid[0, 0]
    fields = grid if name.startswith("IQ3") else np.searchsorted(np.unique(grid), grid)
    bits = 32 // grid.shape[1]
    return [sum(int(field) << bits * i for i, field in enumerate(entry)) for entry in fields]


def main() -> None:
    print(OPENING)
    for name in ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]:
        words = entries(name)
        lines = textwrap.wrap(", ".join(f"0x{word:08x}" for word in words), 108)
        print(f"CODEBOOK {name}_CODEBOOK[{len(words)}] = {{", *lines, sep="\n  ", end="\n};\n")


if __name__ == "__main__":
    main()
