#!/usr/bin/env python3
"""Prints the mean KL divergence, in nats, of runs from a reference run.

Each file holds raw FP32 logits, [rows][vocab], as voltaic-logits and llama-logits write them.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]


def log_softmax(logits: Floats) -> Floats:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    result: Floats = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


def divergence(reference_logits: Floats, logits: Floats) -> float:
    expected = log_softmax(reference_logits)
    return float(np.sum(np.exp(expected) * (expected - log_softmax(logits))))


def map_logits(path: Path, n_vocab: int) -> Floats:
    n_rows, rest = divmod(path.stat().st_size, 4 * n_vocab)
    if rest or not n_rows:
        raise ValueError(f"{path} does not hold whole rows of {n_vocab} logits")
    logits: Floats = np.memmap(path, "<f4", "r", shape=(n_rows, n_vocab))
    if not np.isfinite(logits).all():
        raise ValueError(f"{path} holds NaN or infinity")
    return logits


def report(reference: Floats, path: Path) -> None:
    logits = map_logits(path, reference.shape[1])
    if len(logits) != len(reference):
        raise ValueError(f"{path} has {len(logits)} rows, and the reference {len(reference)}")
    rows = np.array([divergence(*pair) for pair in zip(reference, logits, strict=True)])
    agreement = np.mean(reference.argmax(axis=1) == logits.argmax(axis=1))
    print(
        f"{path}: mean KL {rows.mean():.4e}, largest {rows.max():.2e}, "
        f"same top token in {agreement:.1%} of {len(rows)} rows"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocab", type=int, required=True, help="logits a row")
    parser.add_argument("reference", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    args = parser.parse_args()
    if args.vocab < 1:
        parser.error("--vocab must be positive")
    try:
        reference = map_logits(args.reference, args.vocab)
        for path in args.runs:
            report(reference, path)
    except (OSError, ValueError) as error:
        sys.exit(f"divergence: {error}")


if __name__ == "__main__":
    main()
