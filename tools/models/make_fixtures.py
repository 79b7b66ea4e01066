#!/usr/bin/env python3
"""Writes the small test models, and what llama.cpp makes of them. See tests/fixtures/README.md."""

import argparse
import ctypes
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fixture_vocabulary import byte_level_bpe, sentence_piece
from gguf_writer import Array, Format, Tensor, Value, write_gguf
from random_families import DeepSeek2, FlashNext, Gemma4, GptOss, MuseGlimmer, Qwen3Next
from random_model import Model, Recipe

ROOT = Path(__file__).resolve().parents[2]
N_CONTEXT = 512
N_TOKENS = 130
N_SHARED_IDS = 300  # every vocabulary is larger

# Scores with a deviation near 2 make attention pick out positions; logits likewise pick out tokens.
GAINS = {"attn_q.weight": 2.0, "attn_q_norm.weight": 2.0, "token_embd.weight": 2.0, "output.weight": 2.0}
# As in Qwen2.5, the slowest-turning elements of each key dwarf the others.
KEY_OUTLIER = 50.0
# It ends the history of an n-gram, and occurs twice among the tokens.
SEPARATOR = 95
# The matrices that write to the residual.
WRITERS = ("attn_output", "ssm_out", "ffn_down", "ple_value")


@dataclass(frozen=True)
class Fixture:
    model: Model
    tokenizer: dict[str, Value]
    recipe: Recipe
    metadata: dict[str, Value] = field(default_factory=dict)
    tensors: tuple[Tensor, ...] = ()
    gains: dict[str, float] = field(default_factory=dict)
    variant: str = ""

    @property
    def name(self) -> str:
        return self.model.architecture + self.variant


def rotation(*formats: Format) -> Recipe:
    """Deals the formats out to the roles in turn, starting two further on in each layer."""
    roles = "attn_q attn_k attn_v ffn_gate ffn_up attn_output ffn_down token_embd output"
    roles += " attn_qkv attn_gate ssm_alpha ssm_beta ssm_out"
    return lambda role, layer: formats[(roles.split().index(role) + 2 * layer) % len(formats)]


def by_role(usual: Format, **others: tuple[Format, ...]) -> Recipe:
    """`others` has a format for each layer."""
    return lambda role, layer: others[role][layer] if role in others else usual


# fmt: off
FIXTURES = [
    Fixture(Model(architecture="llama", n_layers=3, n_embedding=192, n_feed_forward=320,
                  n_heads=6, n_kv_heads=2, head_size=64, rope_base=1e4, tied=True),
            sentence_piece(),
            rotation(Format.Q4_0, Format.Q8_0, Format.Q5_0),
            tensors=(Tensor("rope_freqs.weight", (32,)),)),
    Fixture(Model(architecture="qwen2", n_layers=2, n_embedding=256, n_feed_forward=256,
                  n_heads=4, n_kv_heads=2, head_size=64, rope_base=1e6),
            byte_level_bpe("qwen2"),
            rotation(Format.Q8_0, Format.F16, Format.BF16, Format.Q4_0, Format.Q4_K),
            {"qwen2.rope.scaling.type": "linear", "qwen2.rope.scaling.factor": 4.0}),
    Fixture(Model(architecture="qwen3", n_layers=2, n_embedding=256, n_feed_forward=512,
                  n_heads=4, n_kv_heads=2, head_size=128, rope_base=1e4),
            byte_level_bpe("qwen2"),
            rotation(Format.Q4_K, Format.Q5_K, Format.Q6_K, Format.Q4_0, Format.Q8_0),
            {"qwen3.rope.scaling.type": "yarn", "qwen3.rope.scaling.factor": 4.0,
             "qwen3.rope.scaling.original_context_length": N_CONTEXT // 4}),
    Fixture(Model(architecture="qwen35", n_layers=4, n_embedding=256, n_feed_forward=256,
                  n_heads=4, n_kv_heads=2, head_size=256, rope_base=1e4,
                  n_delta_key_heads=2, n_delta_value_heads=4),
            byte_level_bpe("qwen35"),
            rotation(Format.Q5_K, Format.Q4_K, Format.Q4_K, Format.Q6_K, Format.Q4_K, Format.Q8_0,
                     Format.Q4_K),
            # Lifts the one attention layer above the rounding noise of the three before it.
            gains={"token_embd.weight": 24.0, "attn_output.weight": 5.0}),
    Fixture(Model(architecture="qwen35moe", n_layers=2, n_embedding=256, n_feed_forward=64,
                  n_heads=2, n_kv_heads=1, head_size=256, rope_base=1e4,
                  n_delta_key_heads=1, n_delta_value_heads=2, attention_interval=2,
                  n_experts=8, n_used_experts=3, n_shared_hidden=96, fused_layers=(0,)),
            byte_level_bpe("qwen35"),
            by_role(Format.Q4_K, token_embd=(Format.Q8_0,), ffn_up_exps=(Format.Q4_K, Format.Q5_K),
                    ffn_down_exps=(Format.Q5_0, Format.Q8_0), ffn_gate_shexp=(Format.Q8_0, Format.Q6_K),
                    ffn_down_shexp=(Format.Q8_0, Format.Q4_0)),
            gains={"token_embd.weight": 16.0, "attn_output.weight": 3.0, "ffn_down_exps.weight": 2.0}),
    Fixture(Model(architecture="qwen3moe", n_layers=2, n_embedding=256, n_feed_forward=256,
                  n_heads=2, n_kv_heads=1, head_size=128, rope_base=1e4, n_experts=4, n_used_experts=2),
            byte_level_bpe("qwen2"),
            by_role(Format.Q4_K, token_embd=(Format.Q8_0,), ffn_down_exps=(Format.Q6_K, Format.Q4_K)),
            gains={"token_embd.weight": 16.0, "ffn_down_exps.weight": 2.0}),
    Fixture(Model(architecture="llama", n_layers=2, n_embedding=128, n_feed_forward=96,
                  n_heads=2, n_kv_heads=1, head_size=64, rope_base=1e4, n_experts=6, n_used_experts=2),
            sentence_piece(),
            by_role(Format.Q4_0, token_embd=(Format.Q8_0,), ffn_gate_exps=(Format.Q8_0, Format.Q4_0)),
            gains={"token_embd.weight": 12.0, "ffn_down_exps.weight": 2.0}, variant="-moe"),
    Fixture(Model(architecture="mistral3", n_layers=2, n_embedding=128, n_feed_forward=128,
                  n_heads=2, n_kv_heads=1, head_size=128, rope_base=1e4),
            sentence_piece(),
            rotation(Format.Q8_0, Format.Q4_0, Format.Q5_0),
            {"mistral3.rope.scaling.type": "yarn", "mistral3.rope.scaling.factor": 16.0,
             "mistral3.rope.scaling.original_context_length": N_CONTEXT // 16,
             "mistral3.rope.scaling.yarn_beta_fast": 2.0, "mistral3.rope.scaling.yarn_beta_slow": 0.25,
             "mistral3.rope.scaling.yarn_log_multiplier": 0.7, "mistral3.attention.temperature_scale": 0.3},
            gains={"attn_q.weight": 1.4}),
    Fixture(Model(architecture="gemma3", n_layers=3, n_embedding=128, n_feed_forward=128,
                  n_heads=2, n_kv_heads=1, head_size=256, rope_base=1e6, tied=True),
            sentence_piece(),
            rotation(Format.Q4_0, Format.Q8_0, Format.Q5_0),
            {"gemma3.attention.sliding_window": 40, "gemma3.attention.sliding_window_pattern": 2,
             "gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0,
             "gemma3.final_logit_softcapping": 8.0},
            gains={"token_embd.weight": 1.5, "attn_q_norm.weight": 1.5}),
    Fixture(Gemma4(n_layers=3, n_embedding=96, n_feed_forward=32, n_dense_hidden=96,
                   n_heads=2, n_kv_heads=1, n_local_kv_heads=2, attention_interval=2, window=40,
                   n_experts=6, n_used_experts=2, fused_layers=(0, 2), logit_cap=8.0),
            sentence_piece(),
            by_role(Format.Q4_0, token_embd=(Format.Q8_0,),
                    ffn_down_exps=(Format.Q5_0, Format.Q8_0, Format.Q4_0)),
            gains={"token_embd.weight": 1.5, "attn_q_norm.weight": 1.0}, variant="-moe"),
    Fixture(Gemma4(n_layers=6, n_embedding=64, n_feed_forward=64, n_dense_hidden=64,
                   n_heads=2, n_kv_heads=1, n_local_kv_heads=1, attention_interval=2, window=40,
                   layer_embedding_size=32, n_sharing_layers=2, logit_cap=8.0),
            sentence_piece(),
            by_role(Format.Q4_0, token_embd=(Format.Q8_0,), per_layer_token_embd=(Format.Q5_0,)),
            gains={"token_embd.weight": 1.5, "attn_q_norm.weight": 0.7}, variant="-e"),
    Fixture(GptOss(n_layers=3, n_embedding=96, n_feed_forward=64, n_heads=8, n_kv_heads=1, window=40,
                   n_experts=6, n_used_experts=2),
            byte_level_bpe("qwen2"),
            lambda role, _: Format.MXFP4 if role.endswith("_exps") else Format.Q8_0,
            # Gate and up reach the clamp. The router's bias is too small to bring two scores together.
            gains={"token_embd.weight": 10.0, "attn_q.weight": 1.0, "ffn_gate_inp.bias": 0.1,
                   "ffn_gate_exps.weight": 4.0, "ffn_up_exps.weight": 4.0, "ffn_down_exps.weight": 0.125}),
    Fixture(DeepSeek2(n_layers=3, n_embedding=64, n_feed_forward=32, n_dense_hidden=96,
                      n_heads=2, query_rank=64, n_experts=6, n_used_experts=2),
            byte_level_bpe("qwen2"),
            by_role(Format.Q4_0, token_embd=(Format.Q8_0,), attn_v_b=(Format.Q4_K, Format.Q6_K, Format.Q4_K),
                    attn_k_b=(Format.Q4_0, Format.Q4_0, Format.Q5_0)),
            gains={"token_embd.weight": 12.0, "attn_q_b.weight": 1.5, "attn_output.weight": 2.0}),
    Fixture(Qwen3Next(n_layers=3, n_embedding=96, n_feed_forward=32, n_heads=2, n_kv_heads=1,
                      n_delta_key_heads=2, n_delta_value_heads=4, attention_interval=2,
                      n_experts=6, n_used_experts=2, n_shared_hidden=32, early_layers=(2,)),
            byte_level_bpe("qwen2"),
            by_role(Format.Q4_0, token_embd=(Format.Q8_0,), ssm_ba=(Format.Q8_0,) * 3),
            gains={"token_embd.weight": 10.0, "attn_output.weight": 3.0, "ffn_down_exps.weight": 2.0}),
    Fixture(MuseGlimmer(n_layers=3, n_embedding=96, n_feed_forward=96, n_heads=2, n_kv_heads=1,
                        attention_interval=2, window=40, logit_cap=8.0),
            byte_level_bpe("qwen2"),
            rotation(Format.Q8_0, Format.Q4_0, Format.Q5_0),
            gains={"output.weight": 10.0, "attn_q_norm.weight": 1.5}),
    Fixture(FlashNext(n_layers=4, n_embedding=128, n_feed_forward=32, n_heads=2, n_kv_heads=1, rope_base=1e4,
                      n_delta_key_heads=1, n_delta_value_heads=2, attention_interval=2,
                      n_experts=6, n_used_experts=2, n_shared_hidden=32, blend_rank=32, n_chosen_keys=24,
                      ngram_layer=2, heads_per_ngram=2, separator=SEPARATOR, n_ngram_rows=100),
            byte_level_bpe("qwen35"),
            lambda role, _: Format.IQ4_NL if role == "per_layer_token_embd" else
                            Format.Q4_0 if role.startswith(("attn", "ffn")) else Format.Q8_0,
            gains={"token_embd.weight": 12.0, "per_layer_token_embd.weight": 3.0, "output.weight": 4.0,
                   "attn_output.weight": 2.0, "ssm_out.weight": 0.7, "ffn_down_exps.weight": 3.0,
                   "hc_attn_norm.weight": 2.0, "hc_attn_up.weight": 3.0, "hc_ffn_up.weight": 6.0,
                   "output_hc_up.weight": 6.0, "ple_conv1d.weight": 0.5, "attn_q_norm.weight": 1.5}),
]
# fmt: on


class LlamaCpp:
    """An installed llama.cpp, as quantizer and as reference."""

    def __init__(self, prefix: Path, scratch: Path) -> None:
        self.prefix = prefix
        self.scratch = scratch
        self.ggml = ctypes.CDLL(str(prefix / "lib/libggml-base.so"))
        build = ["cc", "-O2", f"-I{ROOT}", f"-I{prefix}/include", f"{ROOT}/tools/quality/llama_logits.c"]
        link = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lllama", "-o", f"{scratch}/llama-logits"]
        subprocess.run(build + link, check=True)

    def quantize(self, tensor: Tensor, values: Array) -> Array:
        blocks = np.zeros(tensor.n_bytes, np.uint8)
        row_length = tensor.shape[0]
        extent = map(ctypes.c_int64, (0, values.size // row_length, row_length))
        self.ggml.ggml_quantize_chunk(tensor.format.type_id, values.ctypes, blocks.ctypes, *extent, None)
        return blocks

    def dequantize(self, path: Path) -> Path:
        expanded = self.scratch / "expanded.gguf"
        command = [f"{self.prefix}/bin/llama-quantize", "--allow-requantize", str(path), str(expanded), "F32"]
        subprocess.run(command, check=True, capture_output=True)
        return expanded

    def logits(self, path: Path, kv_type: str, tokens: Path) -> Array:
        command = [f"{self.scratch}/llama-logits", str(path), kv_type]
        raw = subprocess.check_output(command, input=tokens.read_bytes())
        return np.frombuffer(raw, "<f4").reshape(N_TOKENS, -1)


def separate_routes(rng: np.random.Generator, name: str, values: Array, model: Model) -> None:
    """Keeps rounding from changing a token's experts, as it would wherever two scores nearly tie.

    The residual's first n_experts values are levels far apart, which only the embedding writes. A router
    reads them in an order of its own. One level is every token's highest and one its lowest, so in each
    layer one expert gets all the rows and one gets none.
    """
    n_experts = model.n_experts
    if name == "token_embd.weight":
        levels = np.tile(np.linspace(-1.5, 1.5, n_experts), (len(values), 1))
        levels[:, 1:-1] = rng.permuted(levels[:, 1:-1], axis=1)
        values[:, :n_experts] = levels / (np.sqrt(model.n_embedding) if isinstance(model, Gemma4) else 1)
    elif name == "ffn_gate_inp.weight":
        values[:] = rng.permutation(np.eye(*values.shape))
    elif name == "ffn_gate_inp.scale":
        values[:n_experts] = values.max()
    elif name == "exp_probs_b.bias":  # whole numbers outweigh any score
        values[:] = rng.permutation([1, -1] + [0] * (n_experts - 2))
    elif name in ("ffn_norm.weight", "post_attention_norm.weight"):
        values[:n_experts] = 1
    elif name.startswith(WRITERS) and name.endswith(".weight"):
        values[..., :n_experts, :] = 0
    elif name.startswith(WRITERS) and name.endswith(".bias"):
        values[..., :n_experts] = 0


def separate_blocks(rng: np.random.Generator, name: str, values: Array, model: Model) -> None:
    """Likewise keeps rounding from changing the blocks that an indexer chooses.

    The value after the routers' marks one token in six, and outweighs the rest of a block. The indexer reads
    nothing else, and its norms leave only the sign. So a score depends on two signs and a distance. All these
    values pass the streams' norms and gates alike.
    """
    mark = model.n_experts
    if name == "token_embd.weight":
        values[:, mark] = rng.choice([0.4] * 5 + [-3], len(values))
    elif name in ("q_proj.weight", "k_proj.weight"):
        column = 64 * rng.standard_normal(len(values))
        values[:] = 0
        # A key has one value, which RoPE turns, since F16 would round several unevenly.
        rows = slice(None) if name == "q_proj.weight" else slice(7, 8)
        values[rows, mark] = column[rows]
    elif name.startswith("hc_") and name.endswith("_norm.weight"):
        values.reshape(-1, model.n_embedding)[:, : mark + 1] = 2
    elif name.startswith("hc_") and name.endswith("_up.weight"):
        values.reshape(-1, model.n_embedding, values.shape[-1])[:, : mark + 1] = 0
    elif name.startswith(WRITERS):
        values[..., mark, :] = 0


def write_model(path: Path, fixture: Fixture, llama: LlamaCpp) -> None:
    rng = np.random.default_rng(list(path.stem.encode()))
    model = fixture.model

    def contents(tensor: Tensor) -> Iterator[Array]:
        name = ".".join(tensor.name.split(".")[-2:])
        values = model.random_values(rng, tensor) * np.float32((GAINS | fixture.gains).get(name, 1))
        if tensor in fixture.tensors:  # RoPE's divisors
            values[:] = np.geomspace(1, 8, values.size)
        if name == "attn_k.bias" and model.architecture == "qwen2":
            values.reshape(-1, model.head_size // 2)[:, -2:] = KEY_OUTLIER, -KEY_OUTLIER
        if model.n_experts:
            separate_routes(rng, name, values, model)
        if isinstance(model, FlashNext):
            separate_blocks(rng, name, values, model)
        yield llama.quantize(tensor, values)

    vocabulary = fixture.tokenizer["tokenizer.ggml.tokens"]
    assert isinstance(vocabulary, list)
    metadata = model.metadata(N_CONTEXT, len(vocabulary)) | fixture.metadata | fixture.tokenizer
    metadata["general.name"] = f"{fixture.name} fixture"
    write_gguf(path, metadata, [*model.tensors(len(vocabulary), fixture.recipe), *fixture.tensors], contents)


def write_reference(path: Path, llama: LlamaCpp, tokens: Path) -> None:
    """Also prints how far llama.cpp's own rounding moves it, as a guide to tolerances."""
    next_ids = np.loadtxt(tokens, int)[1:]

    def logprobs(logits: Array) -> Array:
        rows = logits[:-1].astype(np.float64)
        chosen: Array = rows[np.arange(len(rows)), next_ids] - np.logaddexp.reduce(rows, axis=1)
        return chosen

    expanded = llama.dequantize(path)
    exact = llama.logits(expanded, "f32", tokens)
    scores = np.column_stack((next_ids, logprobs(exact)))
    np.savetxt(path.with_suffix(".logprobs.txt"), scores, "%d\t%.6f")
    np.savetxt(path.with_suffix(".logits.txt"), exact[-1], "%.6f")

    for label, weights, kv_type in (("F16 KV cache", expanded, "f16"), ("quantized kernels", path, "f32")):
        rounded = llama.logits(weights, kv_type, tokens)
        errors = abs(logprobs(rounded) - logprobs(exact))
        print(
            f"{path.name}, {label}: log-probabilities move by {errors.mean():.4f} on average and "
            f"{errors.max():.4f} at most, the last logits by {abs(rounded[-1] - exact[-1]).max():.4f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama", type=Path, help="the folder that holds llama.cpp's bin, include and lib")
    parser.add_argument("names", nargs="+", choices=[fixture.name for fixture in FIXTURES])
    parser.add_argument("--output", type=Path, default=ROOT / "tests/fixtures")
    args = parser.parse_args()

    args.output.mkdir(exist_ok=True)
    tokens = args.output / "tokens.txt"
    np.savetxt(tokens, [1, *np.random.default_rng(1).integers(3, N_SHARED_IDS, N_TOKENS - 1)], "%d")
    with tempfile.TemporaryDirectory() as scratch:
        llama = LlamaCpp(args.llama.resolve(), Path(scratch))
        for fixture in (fixture for fixture in FIXTURES if fixture.name in args.names):
            path = args.output / f"{fixture.name}.gguf"
            write_model(path, fixture, llama)
            write_reference(path, llama, tokens)


if __name__ == "__main__":
    main()
