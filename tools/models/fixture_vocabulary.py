"""The tokenizers of the test models: every byte, and the prefixes of a few common words."""

import string

from gguf_writer import Value

NORMAL, UNKNOWN, CONTROL, BYTE = 1, 2, 3, 6
WORDS = ("the", "and", "that", "with", "once", "upon", "time", "there", "was", "hello", "world", "little")


def _prefixes(space: str) -> list[str]:
    """Each is an earlier one, or the space, with one more letter: so each is one merge away."""
    return list(dict.fromkeys(space + word[:n] for word in WORDS for n in range(1, len(word) + 1)))


def _keys(tokens: list[tuple[str, int]], **others: Value) -> dict[str, Value]:
    others |= {"tokens": [text for text, _ in tokens], "token_type": [kind for _, kind in tokens]}
    return {f"tokenizer.ggml.{key}": value for key, value in others.items()}


def byte_level_bpe(pre_tokenizer: str) -> dict[str, Value]:
    """The id of a byte is its value."""
    hidden = [*range(33), *range(127, 161), 173]
    spellings = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    merged = _prefixes(spellings[ord(" ")])
    tokens = [(text, NORMAL) for text in spellings + merged]
    first_control = len(tokens)
    tokens += [(text, CONTROL) for text in ("<|endoftext|>", "<|im_start|>", "<|im_end|>")]
    return _keys(
        tokens,
        model="gpt2",
        pre=pre_tokenizer,
        merges=[f"{text[:-1]} {text[-1]}" for text in merged],
        bos_token_id=first_control,
        eos_token_id=first_control + 2,
        add_bos_token=False,
    )


def sentence_piece(n_tokens: int = 0) -> dict[str, Value]:
    """The id of a byte is its value plus 3. Numbered words fill it up to n_tokens."""
    space = "\u2581"
    tokens = [("<unk>", UNKNOWN), ("<s>", CONTROL), ("</s>", CONTROL)]
    tokens += [(f"<0x{byte:02X}>", BYTE) for byte in range(256)]
    tokens += [(text, NORMAL) for text in [*_prefixes(space), space, *string.ascii_lowercase]]
    tokens += [(f"{space}w{number}", NORMAL) for number in range(len(tokens), n_tokens)]
    return _keys(
        tokens,
        model="llama",
        scores=[-float(rank) for rank in range(len(tokens))],
        unknown_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        add_bos_token=True,
    )
