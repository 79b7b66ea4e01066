#!/usr/bin/env python3
"""Writes a benchmark model: a real model's shape and mix of tensor types, with seeded random weights.

It takes as long to run as the real one, and says nothing about quality.

A random MTP block would never guess right. So with --mtp the embeddings are so large that the layers barely
change them, and the block passes a token's embedding on with some noise. About three drafts in four are then
right, as with a trained block on mixed text.
"""

import argparse
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fixture_vocabulary import sentence_piece
from gguf_writer import Array, Format, Tensor, write_gguf
from random_families import DeepSeek2, FlashNext, Gemma4, GptOss
from random_model import Model

N_CONTEXT = 262144
N_VOCAB = {"qwen35": 248320, "qwen35moe": 248320, "qwen4exp": 248320, "llama": 128256}
N_VOCAB |= {"gemma4": 262144, "gpt-oss": 201088, "deepseek2": 154880}
POOL_BYTES = 16 << 20
# With an MTP block: the embeddings' deviation, the block's noise beside that, and the tokens that are likely.
EMBEDDING_SIZE, DRAFT_NOISE, N_COMMON_TOKENS = 400.0, 0.1, 65536
# So that the token chooses the experts, and not what all rows share: the embeddings' deviation, and a
# factor on biases and on the norms that would make each layer's result as large as the embedding.
ROUTING_EMBEDDING_SIZE, DAMPING = 4.0, 0.02

# fmt: off
MODELS = {
    "qwen35-9b": Model(architecture="qwen35", n_layers=32, n_embedding=4096, n_feed_forward=12288,
                       n_heads=16, n_kv_heads=4, head_size=256, rope_base=1e7,
                       n_delta_key_heads=16, n_delta_value_heads=32),
    "qwen35-27b": Model(architecture="qwen35", n_layers=64, n_embedding=5120, n_feed_forward=17408,
                        n_heads=24, n_kv_heads=4, head_size=256, rope_base=1e7,
                        n_delta_key_heads=16, n_delta_value_heads=48),
    "qwen35-35b-a3b": Model(architecture="qwen35moe", n_layers=40, n_embedding=2048, n_feed_forward=512,
                            n_heads=16, n_kv_heads=2, head_size=256, rope_base=1e7,
                            n_delta_key_heads=16, n_delta_value_heads=32,
                            n_experts=256, n_used_experts=8, n_shared_hidden=512),
    "llama-8b": Model(architecture="llama", n_layers=32, n_embedding=4096, n_feed_forward=14336,
                      n_heads=32, n_kv_heads=8, head_size=128, rope_base=1e6),
    "gemma4-12b": Gemma4(n_layers=48, n_embedding=3840, n_feed_forward=15360, n_dense_hidden=15360,
                         n_heads=16, n_kv_heads=1, n_local_kv_heads=8),
    "gemma4-26b-a4b": Gemma4(n_layers=30, n_embedding=2816, n_feed_forward=704, n_dense_hidden=2112,
                             n_heads=16, n_kv_heads=2, n_local_kv_heads=8,
                             n_experts=128, n_used_experts=8, fused_layers=tuple(range(30))),
    "gpt-oss-20b": GptOss(n_layers=24, n_embedding=2880, n_feed_forward=2880, n_heads=64, n_kv_heads=8,
                          n_experts=32, n_used_experts=4),
    "glm-4.7-flash": DeepSeek2(n_layers=47, n_embedding=2048, n_feed_forward=1536, n_dense_hidden=10240,
                               n_heads=20, query_rank=768, n_experts=64, n_used_experts=4),
    "qwen3.8-flash-next": FlashNext(n_layers=48, n_embedding=2560, n_feed_forward=640,
                                    n_heads=24, n_kv_heads=2, n_delta_key_heads=16, n_delta_value_heads=48,
                                    n_experts=512, n_used_experts=10, n_shared_hidden=640,
                                    n_ngram_rows=100000),
}
# fmt: on


def recipe(model: Model, role: str, layer: int) -> Format:
    """Much as in a published Q4_K_M file."""
    if isinstance(model, GptOss):
        return Format.MXFP4 if role.endswith("_exps") else Format.Q8_0
    if role == "per_layer_token_embd":
        return Format.IQ4_NL
    is_small = role.startswith(("ssm_alpha", "ssm_beta", "nextn", "hc_", "output_hc_", "ple_", "indexer"))
    if is_small or (model.is_hybrid and role.endswith("_shexp")):
        return Format.Q8_0
    is_output = role == ("token_embd" if model.tied else "output")
    if is_output or role == "attn_v" or (role.startswith("ffn_down") and layer % 2 == 0):
        return Format.Q6_K
    return Format.Q5_K if role in ("attn_qkv", "ssm_out") else Format.Q4_K


def with_whole_blocks(tensor: Tensor) -> Tensor:
    """Rows that are no multiple of 256 get the type that llama.cpp falls back to."""
    if tensor.shape[0] % tensor.format.block_values == 0:
        return tensor
    return dataclasses.replace(tensor, format=Format.Q5_0 if tensor.format is Format.Q4_K else Format.Q8_0)


def rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def set_half(blocks: Array, offset: int, value: float) -> None:
    blocks[:, offset : offset + 2].view("<f2")[:] = value


def random_blocks(rng: np.random.Generator, block_format: Format, deviation: float) -> Array:
    """Random bytes, but for the scales, which give the weights a mean near 0 and that deviation."""
    shape = (POOL_BYTES // block_format.block_bytes, block_format.block_bytes)
    blocks = rng.integers(256, size=shape, dtype=np.uint8)
    any_int8 = rms(np.arange(-128, 128))
    if block_format is Format.Q8_0:
        set_half(blocks, 0, deviation / any_int8)
    elif block_format in (Format.Q5_0, Format.IQ4_NL):  # alternating signs centre their uneven levels
        set_half(blocks, 0, deviation / (rms(np.arange(-16, 16)) if block_format is Format.Q5_0 else 67))
        blocks[::2, 1] |= 0x80
    elif block_format is Format.MXFP4:  # a power of two scales these magnitudes
        blocks[:, 0] = 127 + round(np.log2(deviation / rms(np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]))))
    elif block_format is Format.Q6_K:
        set_half(blocks, 208, deviation / (any_int8 * rms(np.arange(-32, 32))))
    else:
        # A weight is d * scale * code - dmin * minimum. With minimum = scale, dmin / d centres the codes.
        codes = np.arange(16 if block_format is Format.Q4_K else 32)
        scales = rng.integers(64, size=(len(blocks), 8), dtype=np.uint8)
        first, last = scales[:, :4], scales[:, 4:]
        blocks[:, 4:8] = blocks[:, 8:12] = first | (last >> 4 << 6)
        blocks[:, 12:16] = (last & 15) | (last << 4)
        d = deviation / (rms(scales) * float(codes.std()))
        set_half(blocks, 0, d)
        set_half(blocks, 2, d * float(codes.mean()))
    return blocks


def noisy_identity(rng: np.random.Generator, width: int) -> Array:
    """An MTP block's projection in Q8_0: the embedding as it was, and noise from the hidden state."""
    blocks_a_half = width // Format.Q8_0.block_values
    noise = random_blocks(rng, Format.Q8_0, EMBEDDING_SIZE * DRAFT_NOISE * width**-0.5)
    of_hidden = noise[rng.integers(len(noise), size=width * blocks_a_half)]
    of_embedding = np.zeros_like(of_hidden)
    of_embedding[:, 2:] = np.eye(width, dtype=np.uint8).reshape(len(of_hidden), -1)
    set_half(of_embedding, 0, EMBEDDING_SIZE)
    return np.hstack([of_embedding.reshape(width, -1), of_hidden.reshape(width, -1)])


def floats(rng: np.random.Generator, model: Model, tensor: Tensor) -> Array:
    values = model.random_values(rng, tensor)
    if model.tied and tensor.name == "output_norm.weight":
        values[::2] *= -1  # or each token would predict itself
    damped = (
        ("post_attention_norm.weight", "post_ffw_norm.weight") if isinstance(model, Gemma4) else (".bias",)
    )
    if model.n_experts and not model.is_hybrid and tensor.name.endswith(damped):
        values *= DAMPING
    return values


def write_model(path: Path, model: Model, seed: int, has_tokenizer: bool) -> None:
    rng = np.random.default_rng(seed)

    # Drawing gigabytes would take minutes, so matrices are windows into a few pools of blocks.
    @functools.cache
    def pool(block_format: Format, deviation: float) -> Array:
        return random_blocks(rng, block_format, deviation)

    def distinct_rows(tensor: Tensor, n_rows: int, deviation: float) -> Iterator[Array]:
        blocks = pool(tensor.format, deviation)
        for _ in range(tensor.shape[0] // tensor.format.block_values):
            yield blocks[rng.integers(len(blocks), size=n_rows)]

    def contents(tensor: Tensor) -> Iterator[Array]:
        width, n_rows = tensor.shape[0], tensor.shape[-1]
        if tensor.name.endswith("eh_proj.weight"):
            yield noisy_identity(rng, n_rows)
        elif tensor.format is Format.F32 and (".nextn." in tensor.name or "output_hc" in tensor.name):
            yield np.ones(width, "<f4")
        elif model.has_mtp and tensor.name == "token_embd.weight":
            yield from distinct_rows(tensor, n_rows, EMBEDDING_SIZE)
        elif model.has_mtp and tensor.name == "output.weight":
            yield from distinct_rows(tensor, N_COMMON_TOKENS, width**-0.5)
            yield from distinct_rows(tensor, n_rows - N_COMMON_TOKENS, width**-0.5 / 2)
        elif tensor.format is Format.F32:
            yield floats(rng, model, tensor)
        elif tensor.name == "token_embd.weight" and isinstance(model, GptOss | DeepSeek2 | FlashNext):
            yield from windows(tensor, ROUTING_EMBEDDING_SIZE)
        else:
            yield from windows(tensor, width**-0.5)

    def windows(tensor: Tensor, deviation: float) -> Iterator[Array]:
        blocks = pool(tensor.format, deviation)
        n_blocks, window = tensor.n_bytes // tensor.format.block_bytes, len(blocks) // 2
        for done in range(0, n_blocks, window):
            start = int(rng.integers(window))
            yield blocks[start : start + min(window, n_blocks - done)]

    n_vocab = N_VOCAB[model.architecture]
    metadata = model.metadata(N_CONTEXT, n_vocab)
    metadata |= sentence_piece(n_vocab) if has_tokenizer else {"tokenizer.ggml.model": "none"}
    tensors = model.tensors(n_vocab, functools.partial(recipe, model))
    write_gguf(path, metadata, [with_whole_blocks(tensor) for tensor in tensors], contents)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tokenizer", action="store_true", help="add a made-up one, so that there is text")
    parser.add_argument("--mtp", action="store_true", help="add an MTP block that mostly guesses right")
    parser.add_argument("--layers", type=int, help="write only so many")
    parser.add_argument(
        "--ngram-rows", type=int, help="for each head of the table; the real one has 20000000"
    )
    args = parser.parse_args()
    model = MODELS[args.model]
    model = dataclasses.replace(model, has_mtp=args.mtp, n_layers=args.layers or model.n_layers)
    if isinstance(model, FlashNext):
        model = dataclasses.replace(model, n_ngram_rows=args.ngram_rows or model.n_ngram_rows)
        if model.n_layers <= model.ngram_layer:
            parser.error(f"{args.model} needs more than {model.ngram_layer} layer, to read its table")
    elif args.ngram_rows:
        parser.error(f"{args.model} has no table of n-grams")
    if model.has_mtp and not model.is_hybrid:
        parser.error(f"{args.model} has no MTP block")
    write_model(args.output, model, args.seed, args.tokenizer)


if __name__ == "__main__":
    main()
