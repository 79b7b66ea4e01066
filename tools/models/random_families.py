"""The families whose keys and tensors differ from Model's by more than a name. Defaults are the real ones."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from gguf_writer import Array, Tensor
from random_model import CONVOLUTION_TAPS, Keys, Model, Shapes

LOCAL_HEAD_SIZE = 256  # in Gemma 4
LATENT_SIZE, ROTATED_SIZE = 512, 64  # the two parts of a row of DeepSeek's cache
N_STREAMS, N_INDEX_HEADS, INDEX_HEAD_SIZE, BLOCK_SIZE = 4, 4, 128, 4  # in Qwen3.8-Flash-Next
HASH_MULTIPLIERS = (23703573157769, 20109073645365, 8052911324071)  # for each token of its longest n-gram


@dataclass(frozen=True, kw_only=True)
class Gemma4(Model):
    """n_kv_heads and head_size are those of the global layers."""

    architecture: str = "gemma4"
    head_size: int = 512
    rope_base: float = 1e6
    tied: bool = True
    attention_interval: int = 6
    window: int = 1024
    logit_cap: float = 30.0
    n_local_kv_heads: int
    n_dense_hidden: int  # twice as many in the sharing layers
    layer_embedding_size: int = 0
    n_sharing_layers: int = 0

    def _is_sharing(self, layer: int) -> bool:
        return layer >= self.n_layers - self.n_sharing_layers

    def _n_hidden(self, layer: int) -> int:
        return self.n_dense_hidden * (1 + self._is_sharing(layer))

    def _with_heads_of(self, layer: int) -> Model:
        local = replace(self, n_kv_heads=self.n_local_kv_heads, head_size=LOCAL_HEAD_SIZE)
        return self if self._is_global(layer) else local

    def _keys(self) -> Keys:
        layers = range(self.n_layers)
        return super()._keys() | {
            "feed_forward_length": [self._n_hidden(layer) for layer in layers],
            "attention.head_count_kv": [self._with_heads_of(layer).n_kv_heads for layer in layers],
            "attention.key_length_swa": LOCAL_HEAD_SIZE,
            "attention.value_length_swa": LOCAL_HEAD_SIZE,
            "attention.sliding_window": self.window,
            "attention.sliding_window_pattern": [not self._is_global(layer) for layer in layers],
            "attention.shared_kv_layers": self.n_sharing_layers,
            "rope.dimension_count_swa": LOCAL_HEAD_SIZE,
            "rope.freq_base_swa": 1e4,
            "embedding_length_per_layer_input": self.layer_embedding_size,
            "final_logit_softcapping": self.logit_cap,
        }

    def _ends(self, n_vocab: int) -> Shapes:
        shapes = super()._ends(n_vocab) | {"rope_freqs.weight": (self.head_size // 2,)}
        if size := self.layer_embedding_size:
            shapes["per_layer_token_embd.weight"] = (self.n_layers * size, n_vocab)
            shapes["per_layer_model_proj.weight"] = (self.n_embedding, self.n_layers * size)
            shapes["per_layer_proj_norm.weight"] = (size,)
        return shapes

    def _mixer(self, layer: int) -> Shapes:
        shapes = self._with_heads_of(layer)._attention()
        if self._is_sharing(layer):
            del shapes["attn_k.weight"], shapes["attn_v.weight"], shapes["attn_k_norm.weight"]
        elif self._is_global(layer) and not self.layer_embedding_size:
            del shapes["attn_v.weight"]
        return shapes

    def _ffn(self, layer: int) -> Shapes:
        width = self.n_embedding
        shapes = self._feed_forward(self._n_hidden(layer)) | {"layer_output_scale.weight": (1,)}
        if self.n_experts:
            shapes |= self._experts(layer) | self._norms(
                "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"
            )
            shapes |= {"ffn_gate_inp.scale": (width,), "ffn_down_exps.scale": (self.n_experts,)}
        if size := self.layer_embedding_size:
            shapes |= {"inp_gate.weight": (width, size), "proj.weight": (size, width)} | self._norms(
                "post_norm"
            )
        return shapes

    def random_values(self, rng: np.random.Generator, tensor: Tensor) -> Array:
        values = super().random_values(rng, tensor)
        length = tensor.shape[0]
        if tensor.name == "rope_freqs.weight":  # only the first quarter of the pairs turns
            values[:] = np.where(np.arange(length) < length // 4, 1, 1e30)
        elif tensor.name.endswith("attn_k_norm.weight"):  # nothing else scales the scores
            values *= 2 / length**0.5
        elif tensor.name.endswith("ffn_gate_inp.scale"):
            values *= length**0.5
        return values


@dataclass(frozen=True, kw_only=True)
class GptOss(Model):
    architecture: str = "gpt-oss"
    head_size: int = 64
    rope_base: float = 150000.0
    window: int = 128

    def _keys(self) -> Keys:
        return super()._keys() | {
            "attention.sliding_window": self.window,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 32.0,
            "rope.scaling.original_context_length": 4096,
        }

    def _layer(self, layer: int) -> Shapes:
        shapes = super()._layer(layer)
        biases = {name.replace(".weight", ".bias"): shape[1:] for name, shape in shapes.items() if shape[1:]}
        return shapes | biases | {"attn_sinks.weight": (self.n_heads,)}

    def random_values(self, rng: np.random.Generator, tensor: Tensor) -> Array:
        if tensor.name.endswith("attn_sinks.weight"):  # from one key's weight to that of hundreds
            return rng.uniform(0, 6, tensor.shape).astype("<f4")
        return super().random_values(rng, tensor)


@dataclass(frozen=True, kw_only=True)
class DeepSeek2(Model):
    """As GLM-4.7-Flash: one dense layer, one shared expert, and a sigmoid's scores with a bias."""

    architecture: str = "deepseek2"
    n_kv_heads: int = 1
    head_size: int = 256
    rope_base: float = 1e6
    n_dense_hidden: int
    query_rank: int

    def _keys(self) -> Keys:
        return super()._keys() | {
            "feed_forward_length": self.n_dense_hidden,
            "attention.q_lora_rank": self.query_rank,
            "attention.kv_lora_rank": LATENT_SIZE,
            "attention.key_length": LATENT_SIZE + ROTATED_SIZE,
            "attention.value_length": LATENT_SIZE,
            "attention.key_length_mla": self.head_size,
            "attention.value_length_mla": self.head_size,
            "rope.dimension_count": ROTATED_SIZE,
            "leading_dense_block_count": 1,
            "expert_shared_count": 1,
            "expert_gating_func": 2,
            "expert_weights_norm": True,
            "expert_weights_scale": 1.8,
        }

    def _attention(self) -> Shapes:
        return {
            "attn_q_a.weight": (self.n_embedding, self.query_rank),
            "attn_q_a_norm.weight": (self.query_rank,),
            "attn_q_b.weight": (self.query_rank, self.n_heads * self.head_size),
            "attn_kv_a_mqa.weight": (self.n_embedding, LATENT_SIZE + ROTATED_SIZE),
            "attn_kv_a_norm.weight": (LATENT_SIZE,),
            "attn_k_b.weight": (self.head_size - ROTATED_SIZE, LATENT_SIZE, self.n_heads),
            "attn_v_b.weight": (LATENT_SIZE, self.head_size, self.n_heads),
            "attn_output.weight": (self.n_heads * self.head_size, self.n_embedding),
        }

    def _ffn(self, layer: int) -> Shapes:
        if layer == 0:
            return self._feed_forward(self.n_dense_hidden)
        shared = self._feed_forward(self.n_feed_forward, "_shexp")
        return self._experts(layer) | shared | {"exp_probs_b.bias": (self.n_experts,)}


@dataclass(frozen=True, kw_only=True)
class Qwen3Next(Model):
    architecture: str = "qwen3next"
    head_size: int = 256
    rope_base: float = 1e7
    early_layers: tuple[int, ...] = ()  # those with q, k, v and the gate in one tensor, as in early files

    def _keys(self) -> Keys:
        return {key: value for key, value in super()._keys().items() if key != "rope.dimension_sections"}

    def _mixer(self, layer: int) -> Shapes:
        shapes = super()._mixer(layer)

        def join(joined: str, *parts: str) -> None:
            n_rows = sum(shapes.pop(f"{part}.weight")[1] for part in parts)
            shapes[f"{joined}.weight"] = (self.n_embedding, n_rows)

        if not self._is_global(layer):
            join("ssm_ba", "ssm_beta", "ssm_alpha")
        if layer in self.early_layers:
            join("ssm_in", "attn_qkv", "attn_gate")
        return shapes


@dataclass(frozen=True, kw_only=True)
class FlashNext(Model):
    """Qwen3.8-Flash-Next. Its table of n-grams has about n_ngram_rows for each head."""

    architecture: str = "qwen4exp"
    head_size: int = 256
    rope_base: float = 1e7
    blend_rank: int = 320
    n_chosen_keys: int = 2048
    ngram_layer: int = 1
    heads_per_ngram: int = 8
    separator: int = 248044
    n_ngram_rows: int

    @property
    def _streams_width(self) -> int:
        return N_STREAMS * self.n_embedding

    def _table_sizes(self) -> list[int]:
        numbers = itertools.count(self.n_ngram_rows)
        primes = (n for n in numbers if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
        return list(itertools.islice(primes, (len(HASH_MULTIPLIERS) - 1) * self.heads_per_ngram))

    def _keys(self) -> Keys:
        sizes = self._table_sizes()
        attends = [self._is_global(layer) for layer in range(self.n_layers)] + [True] * self.has_mtp
        return super()._keys() | {
            "hyper_connection.count": N_STREAMS,
            "hyper_connection.low_rank": self.blend_rank,
            "attention.indexer.head_count": N_INDEX_HEADS,
            "attention.indexer.key_length": INDEX_HEAD_SIZE,
            "attention.indexer.top_k": self.n_chosen_keys,
            "attention.compress_ratios": [BLOCK_SIZE * flag for flag in attends],
            "embedding_length_per_layer_input": self.n_embedding // len(sizes),
            "ple.layers": [self.ngram_layer],
            "ple.ngram_size": len(HASH_MULTIPLIERS),
            "ple.heads_per_ngram": self.heads_per_ngram,
            "ple.conv_kernel": CONVOLUTION_TAPS,
            "ple.eos_token_id": self.separator,
            "ple.layer_multipliers": np.array(HASH_MULTIPLIERS),
            "ple.head_vocab_sizes": np.array(sizes),
            "ple.head_offsets": np.cumsum([0, *sizes[:-1]]),
        }

    def _connection(self, stem: str) -> Shapes:
        return {
            f"{stem}_norm.weight": (self._streams_width,),
            f"{stem}_down.weight": (self._streams_width, self.blend_rank),
            f"{stem}_up.weight": (self.blend_rank, self._streams_width),
        }

    def _ends(self, n_vocab: int) -> Shapes:
        sizes = self._table_sizes()
        shapes = super()._ends(n_vocab) | self._connection("output_hc")
        del shapes["output_norm.weight"]
        return shapes | {"per_layer_token_embd.weight": (self.n_embedding // len(sizes), sum(sizes))}

    def _layer(self, layer: int) -> Shapes:
        shapes = self._ngrams() if layer == self.ngram_layer else {}
        for stem in ("hc_attn", "hc_ffn"):
            shapes |= self._connection(stem) | {f"{stem}_inject.weight": (self._streams_width, N_STREAMS)}
        return shapes | self._mixer(layer) | self._ffn(layer)

    def _ngrams(self) -> Shapes:
        norms: Shapes = {f"ple_norm_{of}.weight": (self._streams_width,) for of in ("key", "query", "conv")}
        return norms | {
            "ple_key.weight": (self.n_embedding, self._streams_width),
            "ple_value.weight": (self.n_embedding, self.n_embedding),
            "ple_conv1d.weight": (CONVOLUTION_TAPS, self._streams_width),
        }

    def _attention(self) -> Shapes:
        return super()._attention() | {
            "indexer.q_proj.weight": (self.n_embedding, N_INDEX_HEADS * INDEX_HEAD_SIZE),
            "indexer.k_proj.weight": (self.n_embedding, INDEX_HEAD_SIZE),
            "indexer.q_norm.weight": (INDEX_HEAD_SIZE,),
            "indexer.k_norm.weight": (INDEX_HEAD_SIZE,),
        }

    def _mtp_input(self) -> Shapes:
        shapes = super()._mtp_input() | self._connection("nextn.hc_head")
        return shapes | {"nextn.hnorm.weight": (self._streams_width,)}


@dataclass(frozen=True, kw_only=True)
class MuseGlimmer(Model):
    architecture: str = "muse-glimmer"
    head_size: int = 128
    rope_base: float = 5e5
    window: int = 2048
    logit_cap: float = 20.0

    def _keys(self) -> Keys:
        return super()._keys() | {
            "attention.sliding_window": self.window,
            "attention.sliding_window_pattern": self.attention_interval,
            "final_logit_softcapping": self.logit_cap,
            "logit_scale": 0.19612,
        }

    def _attention(self) -> Shapes:
        return super()._attention() | {"attn_gate.weight": (self.n_embedding, self.n_heads * self.head_size)}
