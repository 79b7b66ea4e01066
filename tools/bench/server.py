"""Starts `voltaic serve` on loopback, and asks it for completions."""

import http.client
import json
import subprocess
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager

TOKEN_IDS = range(256)  # which every model has


def _await_address(server: subprocess.Popen[str]) -> str:
    said = ""
    for line in server.stderr or ():
        said += line
        if line.split()[-1:] == ["ready"]:
            return said.partition("listening on http://")[2].split()[0]
    raise ValueError(f"the server did not start:\n{said}")


@contextmanager
def serving(command: list[str]) -> Iterator[str]:
    """Gives the server's address. It has exited, and so written any report, when the block ends."""
    on_loopback = [*command, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(on_loopback, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield _await_address(server)
        finally:
            server.terminate()


@contextmanager
def completion(address: str, prompt: list[int] | str, **fields: object) -> Iterator[http.client.HTTPResponse]:
    """Not through urllib, whose opener may spend as long on loading certificates as several steps take."""
    body = {"prompt": prompt, "ignore_eos": True, **fields}
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        with connection.getresponse() as response:
            if response.status != 200:
                raise ValueError(f"the server answered {response.read().decode()}")
            yield response


def require_tokenizer(address: str) -> None:
    """A model without one refuses text, and its streams are silent until they end."""
    with completion(address, "a", max_tokens=1) as response:
        response.read()


def stream_tokens(address: str, prompt: list[int], max_tokens: int) -> Generator[None, None, None]:
    """Yields as each token arrives; closing it hangs up. A chunk's logprobs tell how many it holds."""
    with completion(address, prompt, max_tokens=max_tokens, stream=True, logprobs=0) as response:
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise ValueError(f"a stream ended with {event}")
            for _ in (event["choices"][0]["logprobs"] or {}).get("tokens", ()):
                yield
