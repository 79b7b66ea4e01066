"""The keys and tensors of a model of a given shape, and random values that keep its activations near 1."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from gguf_writer import Array, Format, Tensor, Value

DELTA_HEAD_SIZE = 128
CONVOLUTION_TAPS = 4

# From a matrix's role, such as "attn_q", and its layer (0 outside the layers) to its format.
Recipe = Callable[[str, int], Format]
Keys = dict[str, Value]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Model:
    """Llama, Gemma 3 or a Qwen. random_families.py has those that differ more."""

    architecture: str
    n_layers: int
    n_embedding: int
    n_feed_forward: int
    n_heads: int
    n_kv_heads: int
    head_size: int
    n_delta_key_heads: int = 0
    n_delta_value_heads: int = 0
    attention_interval: int = 4  # between the layers that see all positions
    n_experts: int = 0  # each as wide as n_feed_forward
    n_used_experts: int = 0
    n_shared_hidden: int = 0  # the shared expert's width
    fused_layers: tuple[int, ...] = ()  # those whose experts have gate and up in one tensor
    rope_base: float
    tied: bool = False
    has_mtp: bool = False  # a block for multi-token prediction, after the last layer

    @property
    def is_hybrid(self) -> bool:
        return self.architecture in ("qwen35", "qwen35moe", "qwen3next", "qwen4exp")

    def metadata(self, n_context: int, n_vocab: int) -> dict[str, Value]:
        n_blocks = self.n_layers + self.has_mtp
        keys = {"block_count": n_blocks, "context_length": n_context, "vocab_size": n_vocab} | self._keys()
        prefixed = {f"{self.architecture}.{key}": value for key, value in keys.items()}
        return {"general.architecture": self.architecture, **prefixed}

    def _keys(self) -> Keys:
        keys: Keys = {
            "embedding_length": self.n_embedding,
            "feed_forward_length": self.n_feed_forward,
            "attention.head_count": self.n_heads,
            "attention.head_count_kv": self.n_kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.dimension_count": 64 if self.is_hybrid else self.head_size,
            "rope.freq_base": self.rope_base,
        }
        if self.is_hybrid:
            keys |= {
                "rope.dimension_sections": [11, 11, 10, 0],
                "full_attention_interval": self.attention_interval,
                "ssm.conv_kernel": CONVOLUTION_TAPS,
                "ssm.state_size": DELTA_HEAD_SIZE,
                "ssm.group_count": self.n_delta_key_heads,
                "ssm.time_step_rank": self.n_delta_value_heads,
                "ssm.inner_size": self.n_delta_value_heads * DELTA_HEAD_SIZE,
            }
        if self.has_mtp:
            keys["nextn_predict_layers"] = 1
        if self.n_experts:
            keys |= {"expert_count": self.n_experts, "expert_used_count": self.n_used_experts}
        if self.n_experts and self.architecture != "llama":
            keys["expert_feed_forward_length"] = self.n_feed_forward
        if self.n_shared_hidden:
            keys["expert_shared_feed_forward_length"] = self.n_shared_hidden
        return keys

    def tensors(self, n_vocab: int, recipe: Recipe) -> Iterator[Tensor]:
        parts = [("", 0, self._ends(n_vocab))]
        parts += [
            (f"blk.{layer}.", layer, self._layer(layer)) for layer in range(self.n_layers + self.has_mtp)
        ]
        for prefix, layer, shapes in parts:
            for name, shape in shapes.items():
                role = name.partition(".")[0]
                is_matrix = len(shape) > 1 and name.endswith(".weight")
                is_quantized = is_matrix and not role.endswith(("_conv1d", "_inject", "ffn_gate_inp"))
                yield Tensor(prefix + name, shape, recipe(role, layer) if is_quantized else Format.F32)

    def random_values(self, rng: np.random.Generator, tensor: Tensor) -> Array:
        """FP32 values in numpy's order of axes, rows first."""
        noise: Array = rng.standard_normal(tensor.shape[::-1])
        if "norm" in tensor.name or "scale" in tensor.name:
            values = 1 + noise / 5
        elif tensor.name.endswith(".bias"):
            values = noise / 2
        elif tensor.name.endswith("ssm_a"):
            # From heads that forget in a few tokens to heads that remember hundreds.
            values = -rng.permutation(np.geomspace(0.004, 0.4, noise.size))
        else:
            values = noise / np.sqrt(tensor.shape[0])
        return values.astype("<f4")

    def _ends(self, n_vocab: int) -> Shapes:
        table = (self.n_embedding, n_vocab)
        output: Shapes = {} if self.tied else {"output.weight": table}
        return {"token_embd.weight": table} | self._norms("output_norm") | output

    def _layer(self, layer: int) -> Shapes:
        return self._norms("attn_norm") | self._mixer(layer) | self._later_norms() | self._ffn(layer)

    def _mixer(self, layer: int) -> Shapes:
        if layer == self.n_layers:
            return self._mtp_input() | self._attention()
        return self._delta_net() if self.is_hybrid and not self._is_global(layer) else self._attention()

    def _ffn(self, layer: int) -> Shapes:
        return self._experts(layer) if self.n_experts else self._feed_forward(self.n_feed_forward)

    def _is_global(self, layer: int) -> bool:
        return (layer + 1) % self.attention_interval == 0

    def _norms(self, *names: str) -> Shapes:
        return {f"{name}.weight": (self.n_embedding,) for name in names}

    def _mtp_input(self) -> Shapes:
        return {
            "nextn.eh_proj.weight": (2 * self.n_embedding, self.n_embedding),
            "nextn.enorm.weight": (self.n_embedding,),
            "nextn.hnorm.weight": (self.n_embedding,),
        }

    def _attention(self) -> Shapes:
        queries, keys = self.n_heads * self.head_size, self.n_kv_heads * self.head_size
        gates = queries if self.is_hybrid else 0
        shapes: Shapes = {
            "attn_q.weight": (self.n_embedding, queries + gates),
            "attn_k.weight": (self.n_embedding, keys),
            "attn_v.weight": (self.n_embedding, keys),
            "attn_output.weight": (queries, self.n_embedding),
        }
        if self.architecture == "qwen2":
            shapes |= {"attn_q.bias": (queries,), "attn_k.bias": (keys,), "attn_v.bias": (keys,)}
        if self.architecture not in ("llama", "mistral3", "qwen2", "gpt-oss"):
            shapes |= {"attn_q_norm.weight": (self.head_size,), "attn_k_norm.weight": (self.head_size,)}
        return shapes

    def _delta_net(self) -> Shapes:
        n_heads = self.n_delta_value_heads
        values = n_heads * DELTA_HEAD_SIZE
        channels = 2 * self.n_delta_key_heads * DELTA_HEAD_SIZE + values
        return {
            "attn_qkv.weight": (self.n_embedding, channels),
            "attn_gate.weight": (self.n_embedding, values),
            "ssm_alpha.weight": (self.n_embedding, n_heads),
            "ssm_beta.weight": (self.n_embedding, n_heads),
            "ssm_conv1d.weight": (CONVOLUTION_TAPS, channels),
            "ssm_a": (n_heads,),
            "ssm_dt.bias": (n_heads,),
            "ssm_norm.weight": (DELTA_HEAD_SIZE,),
            "ssm_out.weight": (values, self.n_embedding),
        }

    def _later_norms(self) -> Shapes:
        if self.architecture in ("gemma3", "gemma4", "muse-glimmer"):
            return self._norms("ffn_norm", "post_attention_norm", "post_ffw_norm")
        is_misnamed = self.is_hybrid or self.architecture == "gpt-oss"
        return self._norms("post_attention_norm" if is_misnamed else "ffn_norm")

    def _feed_forward(self, n_hidden: int, suffix: str = "") -> Shapes:
        return {
            f"ffn_gate{suffix}.weight": (self.n_embedding, n_hidden),
            f"ffn_up{suffix}.weight": (self.n_embedding, n_hidden),
            f"ffn_down{suffix}.weight": (n_hidden, self.n_embedding),
        }

    def _experts(self, layer: int) -> Shapes:
        one = self._feed_forward(self.n_feed_forward, "_exps")
        if layer in self.fused_layers:
            del one["ffn_gate_exps.weight"], one["ffn_up_exps.weight"]
            one["ffn_gate_up_exps.weight"] = (self.n_embedding, 2 * self.n_feed_forward)
        shapes: Shapes = {name: (*shape, self.n_experts) for name, shape in one.items()}
        shapes["ffn_gate_inp.weight"] = (self.n_embedding, self.n_experts)
        if self.n_shared_hidden:
            shapes["ffn_gate_inp_shexp.weight"] = (self.n_embedding,)
            shapes |= self._feed_forward(self.n_shared_hidden, "_shexp")
        return shapes
