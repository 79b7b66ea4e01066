"""Continues a prompt, and prints the text as it comes."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from ctypes import c_size_t, c_uint64, sizeof, string_at

from binding import (
    ADD_SPECIAL,
    EVENT_IDLE,
    Event,
    Handle,
    RequestOptions,
    Tokens,
    VoltaicError,
    call,
    library,
)


def submit(model: Handle, context: Handle, prompt: bytes) -> None:
    options = RequestOptions()
    library.voltaic_request_defaults(options, sizeof(options))
    options.max_tokens = 64
    options.seed = 1
    tokens, n_tokens, request = Tokens(), c_size_t(), c_uint64()
    call("tokenize", model, prompt, len(prompt), ADD_SPECIAL, tokens, n_tokens)
    try:
        call("submit", context, tokens, n_tokens, options, request)
    finally:
        library.voltaic_free(tokens)


def poll_text(context: Handle) -> Iterator[str]:
    """Polling suits Python better than a callback, in which ctypes swallows exceptions and Ctrl-C."""
    event = Event(size=sizeof(Event))
    while True:
        call("poll", context, event)
        if event.kind == EVENT_IDLE:
            return
        yield string_at(event.text, event.n_text_bytes).decode()
        if event.failure:
            raise VoltaicError(event.failure.contents)


def generate(path: str, prompt: str) -> None:
    model, context = Handle(), Handle()
    with ExitStack() as cleanup:
        call("model_open", model, os.fsencode(path))
        cleanup.callback(library.voltaic_model_close, model)
        call("model_load", model, None, None)
        call("context_open", context, model, None)
        cleanup.callback(library.voltaic_context_close, context)
        submit(model, context, prompt.encode())
        for text in poll_text(context):
            print(text, end="", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: generate.py MODEL PROMPT")
    try:
        generate(sys.argv[1], sys.argv[2])
    except VoltaicError as error:
        sys.exit(str(error))
