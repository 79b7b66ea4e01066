"""Streams a GGUF file to disk with numpy alone, so that it also works where pip does not."""

import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 32
Array = NDArray[Any]
Value = bool | int | float | str | list[bool] | list[int] | list[float] | list[str] | Array


class Format(Enum):
    """A tensor type: its id in the file, the values in a block, and a block's bytes."""

    F32 = (0, 1, 4)
    F16 = (1, 1, 2)
    Q4_0 = (2, 32, 18)
    Q5_0 = (6, 32, 22)
    Q8_0 = (8, 32, 34)
    Q4_K = (12, 256, 144)
    Q5_K = (13, 256, 176)
    Q6_K = (14, 256, 210)
    IQ4_NL = (20, 32, 18)
    BF16 = (30, 1, 2)
    MXFP4 = (39, 32, 17)

    def __init__(self, type_id: int, block_values: int, block_bytes: int) -> None:
        self.type_id = type_id
        self.block_values = block_values
        self.block_bytes = block_bytes


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # the row length first
    format: Format = Format.F32

    @property
    def n_bytes(self) -> int:
        return math.prod(self.shape) // self.format.block_values * self.format.block_bytes


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _value(value: Value) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", 8) + _string(value)
    if isinstance(value, bool):
        return struct.pack("<I?", 7, value)
    if isinstance(value, int):
        return struct.pack("<II", 4, value)
    if isinstance(value, float):
        return struct.pack("<If", 6, value)
    if isinstance(value, np.ndarray):  # of unsigned 64-bit integers
        return struct.pack("<IIQ", 9, 10, value.size) + value.astype("<u8").tobytes()
    # Readers expect other arrays of integers to be signed. Elements carry no type of their own.
    element_type = {int: 5, float: 6, bool: 7, str: 8}[type(value[0])]
    return struct.pack("<IIQ", 9, element_type, len(value)) + b"".join(_value(item)[4:] for item in value)


def _padding(n_bytes: int) -> bytes:
    return bytes(-n_bytes % ALIGNMENT)


def write_gguf(
    path: Path,
    metadata: Mapping[str, Value],
    tensors: Sequence[Tensor],
    contents: Callable[[Tensor], Iterable[Array]],
) -> None:
    """`contents` gives a tensor's bytes in pieces, so no tensor needs to fit in memory."""
    header = bytearray(struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(metadata)))
    for key, value in metadata.items():
        header += _string(key) + _value(value)
    offset = 0
    for tensor in tensors:
        header += _string(tensor.name) + struct.pack("<I", len(tensor.shape))
        header += np.array(tensor.shape, "<u8").tobytes() + struct.pack("<IQ", tensor.format.type_id, offset)
        offset += tensor.n_bytes + len(_padding(tensor.n_bytes))

    with path.open("wb") as file:
        file.write(header + _padding(len(header)))
        for tensor in tensors:
            written = sum(file.write(piece.data) for piece in contents(tensor))
            if written != tensor.n_bytes:
                raise ValueError(f"{tensor.name}: got {written} bytes, expected {tensor.n_bytes}")
            file.write(_padding(written))
