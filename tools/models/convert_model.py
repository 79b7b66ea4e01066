#!/usr/bin/env python3
"""Converts a Hugging Face model of SmolLM's kind (llama layers, byte-level BPE, safetensors) to GGUF."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Json = dict[str, Any]
Floats = NDArray[np.float32]

FILE_TYPES = {
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "F32": gguf.LlamaFileType.ALL_F32,
}
# By the steps of the pre-tokenizer in tokenizer.json.
PRE_TOKENIZERS: dict[tuple[str, ...], str] = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}
# Settings that change the mathematics, and the only value of each that the GGUF would describe truly.
REQUIRED_SETTINGS = {
    "model_type": "llama",
    "hidden_act": "silu",
    "rope_scaling": None,
    "rope_parameters": None,
}


def read_json(path: Path) -> Json:
    content: Json = json.loads(path.read_bytes())
    return content


def read_safetensors(path: Path) -> Iterator[tuple[str, Floats]]:
    """By hand, since the safetensors package needs torch for BF16."""
    file = np.memmap(path, np.uint8, "r")
    data_start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    entries = json.loads(file[8:data_start].tobytes())
    entries.pop("__metadata__", None)
    for name, entry in entries.items():
        if entry["dtype"] not in ("F32", "F16", "BF16"):
            raise ValueError(f"{name} has the unsupported type {entry['dtype']}")
        start, end = entry["data_offsets"]
        values = gguf.dequantize(file[data_start:][start:end], gguf.GGMLQuantizationType[entry["dtype"]])
        yield name, values.reshape(entry["shape"])


def head_size(config: Json) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def add_shape(writer: gguf.GGUFWriter, config: Json) -> None:
    for key, required in REQUIRED_SETTINGS.items():
        if config.get(key) != required:
            raise ValueError(f"config.json: {key} is {config.get(key)}; only {required} is supported")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_theta", 10000.0))


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, n_vocab: int) -> None:
    tokenizer = read_json(folder / "tokenizer.json")
    splitter = tokenizer["pre_tokenizer"] or {}
    steps = tuple(step.get("type") for step in splitter.get("pretokenizers", [splitter]))
    if tokenizer["model"]["type"] != "BPE" or steps not in PRE_TOKENIZERS:
        raise ValueError("tokenizer.json: only the byte-level BPE of GPT-2 and SmolLM is supported")

    tokens = [(f"[PAD{index}]", gguf.TokenType.UNUSED) for index in range(n_vocab)]
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZERS[steps])
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    # The merges, the ids of BOS and EOS, and the chat template.
    gguf.SpecialVocab(folder, load_merges=True, n_vocab=n_vocab).add_to_gguf(writer)


def pair_adjacent(rows: Floats, size: int) -> Floats:
    """RoPE turns elements i and i + size/2 of a head in the checkpoint, but 2i and 2i + 1 in a GGUF."""
    order = np.arange(len(rows)).reshape(-1, 2, size // 2).transpose(0, 2, 1)
    return rows[order.ravel()]


def add_tensors(writer: gguf.GGUFWriter, folder: Path, config: Json, matrix_type: str) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise ValueError(f"{folder} holds no .safetensors file")
    for source_name, source in (tensor for file in files for tensor in read_safetensors(file)):
        name = names.get_name(source_name, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise ValueError(f"unknown tensor {source_name}")
        values = (
            pair_adjacent(source, head_size(config)) if ".attn_q." in name or ".attn_k." in name else source
        )
        tensor_type = gguf.GGMLQuantizationType[matrix_type if values.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(values, tensor_type), raw_dtype=tensor_type)


def convert(folder: Path, output: Path, matrix_type: str = "Q8_0") -> None:
    """`output` appears only once it is complete."""
    config = read_json(folder / "config.json")
    partial = output.with_name(output.name + ".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_name(output.stem)
    writer.add_file_type(FILE_TYPES[matrix_type])
    add_shape(writer, config)
    add_tokenizer(writer, folder, config["vocab_size"])
    add_tensors(writer, folder, config, matrix_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds config.json, tokenizer.json and *.safetensors")
    parser.add_argument("output", type=Path)
    parser.add_argument("--type", type=str.upper, choices=FILE_TYPES, default="Q8_0", help="of the matrices")
    args = parser.parse_args()
    try:
        convert(args.folder, args.output, args.type)
    except KeyError as key:
        sys.exit(f"convert_model: the model's JSON lacks the key {key}")
    except (OSError, ValueError, gguf.QuantError) as error:
        sys.exit(f"convert_model: {error}")


if __name__ == "__main__":
    main()
