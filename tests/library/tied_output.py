"""The output layer of a test model whose first tensor is a tied Q8_0 embedding table."""

import struct
from pathlib import Path

Q8_0, BLOCK_VALUES, ALIGNMENT = 8, 32, 32
BLOCK = struct.Struct(f"<e{BLOCK_VALUES}b")
NAME = b"token_embd.weight"


def logits(model: Path, hidden: list[float]) -> list[float]:
    data = model.read_bytes()
    (n_tensors,) = struct.unpack_from("<Q", data, 8)
    name_start = data.index(NAME)
    _, width, n_rows, tensor_type, offset = struct.unpack_from("<IQQIQ", data, name_start + len(NAME))
    assert (width, tensor_type, offset) == (len(hidden), Q8_0, 0)

    # The weights follow the tensors' records, each a name, a shape, a type and an offset.
    at = name_start - 8
    for _ in range(n_tensors):
        at += 8 + struct.unpack_from("<Q", data, at)[0]
        at += 4 + 8 * struct.unpack_from("<I", data, at)[0] + 4 + 8
    at += -at % ALIGNMENT

    blocks = BLOCK.iter_unpack(data[at : at + n_rows * width // BLOCK_VALUES * BLOCK.size])
    weights = [scale * code for scale, *codes in blocks for code in codes]
    rows = (weights[start : start + width] for start in range(0, len(weights), width))
    return [sum(weight * value for weight, value in zip(row, hidden, strict=True)) for row in rows]
