#!/usr/bin/env python3
"""Gets the default model from Hugging Face: the publisher's GGUF, or else a conversion of a smaller one."""

import argparse
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

from convert_model import convert

GGUF_REPOSITORY = "HuggingFaceTB/SmolLM2-360M-Instruct-GGUF"
GGUF_FILE = "smollm2-360m-instruct-q8_0.gguf"
CHECKPOINT_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKPOINT_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
CONVERTED_FILE = "smollm2-135m-instruct-q8_0.gguf"


def fetch(folder: Path) -> Path:
    try:
        return Path(hf_hub_download(GGUF_REPOSITORY, GGUF_FILE, local_dir=folder))
    except OSError as error:
        reason = type(error).__name__
        print(
            f"Cannot get {GGUF_REPOSITORY} ({reason}); converting {CHECKPOINT_REPOSITORY}.", file=sys.stderr
        )
    for name in CHECKPOINT_FILES:
        hf_hub_download(CHECKPOINT_REPOSITORY, name, local_dir=folder)
    convert(folder, folder / CONVERTED_FILE)
    return folder / CONVERTED_FILE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("link", type=Path, help="becomes a link to the model, which is put beside it")
    link: Path = parser.parse_args().link
    try:
        link.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=link.parent) as scratch:
            model = fetch(Path(scratch))
            model.replace(link.with_name(model.name))
        link.unlink(missing_ok=True)
        link.symlink_to(model.name)
    except OSError as error:
        sys.exit(
            f"Cannot get the default model: {error}\nTo use your own: tools/run run -m FILE.gguf -p TEXT"
        )


if __name__ == "__main__":
    main()
