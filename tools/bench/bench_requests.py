#!/usr/bin/env python3
"""Measures a batch job or the server, and prints its speed beside that of `voltaic bench`.

    tools/bench/bench_requests.py batch --flags "-m model.gguf --route dp4a"
    tools/bench/bench_requests.py serve --flags "-m model.gguf --route dp4a"

Prompts are random token ids. For the server, make the model with --tokenizer, so that text is streamed.
"""

import argparse
import json
import random
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from server import TOKEN_IDS, completion, serving

SHORTEST_PROMPT, LONGEST_PROMPT, DEPTH = 20, 400, 128


def command(args: argparse.Namespace, *words: object) -> list[str]:
    return [str(args.voltaic), *map(str, words), *shlex.split(args.flags)]


def bench_speed(args: argparse.Namespace, *flags: object) -> float:
    (result,) = json.loads(subprocess.check_output(command(args, "bench", *flags, "-r", 2, "-o", "json")))
    return float(result["avg_ts"])


def run_job(args: argparse.Namespace, prompts: list[list[int]]) -> tuple[int, float]:
    """The prompt tokens that were computed, and the seconds from start to exit."""
    lines = "".join(json.dumps({"prompt": prompt, "max_tokens": 1}) + "\n" for prompt in prompts)
    start = time.perf_counter()
    output = subprocess.check_output(command(args, "batch", "-i", "-", "-o", "-"), input=lines.encode())
    seconds = time.perf_counter() - start
    usages = [json.loads(line)["response"]["body"]["usage"] for line in output.splitlines()]
    return sum(u["prompt_tokens"] - u["prompt_tokens_details"]["cached_tokens"] for u in usages), seconds


def measure_batch(args: argparse.Namespace) -> tuple[float, float]:
    """A job of one token stands for the load, which is taken off."""
    reference = bench_speed(args, "-p", args.bench_prompt, "-n", 0)
    lengths = [random.randint(SHORTEST_PROMPT, LONGEST_PROMPT) for _ in range(args.prompts)]
    _, load_seconds = run_job(args, [[0]])
    n_tokens, seconds = run_job(args, [random.choices(TOKEN_IDS, k=length) for length in lengths])
    print(f"{n_tokens} prompt tokens in {seconds:.2f} s, of which the load takes {load_seconds:.2f} s")
    return n_tokens / (seconds - load_seconds), reference


def stream(address: str, prompt: list[int], n_tokens: int) -> int:
    usage = {"include_usage": True}
    with completion(address, prompt, max_tokens=n_tokens, stream=True, stream_options=usage) as response:
        events = response.read().strip().split(b"\n\n")
    if events[-1] != b"data: [DONE]":
        raise ValueError(f"a stream ended with {events[-1].decode()}")
    return int(json.loads(events[-2].removeprefix(b"data: "))["usage"]["completion_tokens"])


def measure_serve(args: argparse.Namespace) -> tuple[float, float]:
    """As in bench, the clients share a prefix, and an untimed first round captures the graphs."""
    reference = bench_speed(args, "-p", 0, "-n", args.tokens, "-d", DEPTH, "-np", args.clients)
    prefix = random.choices(TOKEN_IDS, k=DEPTH)
    with serving(command(args, "serve", "-np", args.clients)) as address:

        def client(_: int) -> int:
            return stream(address, [*prefix, random.choice(TOKEN_IDS)], args.tokens)

        with ThreadPoolExecutor(args.clients) as clients:
            sum(clients.map(client, range(args.clients)))
            start = time.perf_counter()
            n_tokens = sum(clients.map(client, range(2 * args.clients)))
            seconds = time.perf_counter() - start
    print(f"{n_tokens} tokens to {args.clients} clients in {seconds:.2f} s")
    return n_tokens / seconds, reference


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("use", choices=("batch", "serve"))
    parser.add_argument("--flags", required=True, help="for every run of voltaic; -m among them")
    parser.add_argument("--voltaic", type=Path, default=Path(__file__).resolve().parents[2] / "build/voltaic")
    parser.add_argument("--prompts", type=int, default=2000, help="in the job, of 20 to 400 tokens")
    parser.add_argument("--bench-prompt", type=int, default=8192, help="the prefill to compare the job with")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=128, help="in each of the clients' requests")
    args = parser.parse_args()
    args.voltaic = args.voltaic.resolve()
    random.seed(1)
    try:
        speed, reference = (measure_batch if args.use == "batch" else measure_serve)(args)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"bench_requests: {error}")
    print(f"{args.use}: {speed:,.1f} tokens a second, {speed / reference:.1%} of bench's {reference:,.1f}")


if __name__ == "__main__":
    main()
