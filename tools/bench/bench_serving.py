#!/usr/bin/env python3
"""Measures how the server treats requests that compete for its steps and its context.

    tools/bench/bench_serving.py score --flags "-m model.gguf --route dp4a"
    tools/bench/bench_serving.py waits --flags "-m model.gguf --route dp4a"
    tools/bench/bench_serving.py crowd --flags "-m model.gguf --route dp4a" [--max-tokens 4096]

Prompts are fresh random token ids, so none is cached. `waits` and `crowd` stream text, so make their model
with --tokenizer.
"""

import argparse
import itertools
import json
import random
import shlex
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import NamedTuple

from server import TOKEN_IDS, completion, require_tokenizer, serving, stream_tokens

SHORT_PROMPT = 32
LATE = 0.8  # the share of a long prompt's time after which the short request comes


def serve(args: argparse.Namespace, *flags: object) -> AbstractContextManager[str]:
    words = (args.voltaic, "serve", "-c", args.context, *flags, *shlex.split(args.flags))
    return serving([str(word) for word in words])


def new_prompt(n_tokens: int) -> list[int]:
    return random.choices(TOKEN_IDS, k=n_tokens)


def time_prompt(address: str, n_tokens: int, delay: float = 0, **fields: object) -> float:
    """The seconds until the whole answer, which has one token, has been read."""
    prompt = new_prompt(n_tokens)
    time.sleep(delay)
    start = time.perf_counter()
    with completion(address, prompt, max_tokens=1, **fields) as response:
        response.read()
    return time.perf_counter() - start


def measure_score(args: argparse.Namespace) -> None:
    """Scores as lm-eval does. The first round captures the graphs."""
    with serve(args) as address:
        for _ in range(2):
            prefill = args.prompt / time_prompt(address, args.prompt)
            scoring = args.prompt / time_prompt(address, args.prompt, 0, echo=True, logprobs=1)
    print(f"scoring: {scoring:,.0f} tokens a second, {scoring / prefill:.1%} of prefill's {prefill:,.0f}")


class Waits(NamedTuple):
    long: float  # seconds for the long prompt
    short: float  # to the short request's token
    gap: float  # the longest between two tokens of the stream


def compete(address: str, n_prompt: int, stream_limit: int = 0, short_delay: float | None = None) -> Waits:
    """Runs a long prompt, beside a stream if that has a limit, and a short request if that has a delay."""
    with closing(stream_tokens(address, new_prompt(SHORT_PROMPT), stream_limit)) as stream:
        if stream_limit:
            next(stream)
        with ThreadPoolExecutor(2) as pool:
            arrivals = [time.perf_counter()]
            long = pool.submit(time_prompt, address, n_prompt)
            short = (
                None if short_delay is None else pool.submit(time_prompt, address, SHORT_PROMPT, short_delay)
            )
            for _ in stream if stream_limit else ():
                arrivals.append(time.perf_counter())
                if long.done():
                    break
            if stream_limit and not long.done():
                raise ValueError("the stream ended before the long prompt; raise --context")
            gap = max((b - a for a, b in itertools.pairwise(arrivals)), default=0)
            return Waits(long.result(), short.result() if short else 0, gap)


def measure_waits(args: argparse.Namespace) -> None:
    """Two shorter rounds first capture most of the graphs."""
    limit = (args.context - args.prompt) // 2
    with serve(args) as address:
        require_tokenizer(address)
        for stream_limit in (0, limit):
            compete(address, args.prompt // 8, stream_limit, 0)
        alone = compete(address, args.prompt).long
        print(f"the long prompt alone: {alone:.2f} s, {args.prompt / alone:,.0f} tokens a second")
        beside, _, gap = compete(address, args.prompt, limit)
        print(f"beside a stream: {alone / beside:.1%} of that speed; the stream's longest gap is {gap:.3f} s")
        for name, stream_limit, seconds in (("without", 0, alone), ("with", limit, beside)):
            short = compete(address, args.prompt, stream_limit, LATE * seconds).short
            print(f"a short request, {name} the stream: its first token after {short:.3f} s")


def measure_crowd(args: argparse.Namespace) -> None:
    """Each client hangs up once it has its tokens, which the server can foresee no more than an end token."""
    n_reply = 2 * args.context // args.clients - args.prompt
    limit = args.max_tokens or n_reply
    if not 0 < n_reply <= limit:
        raise ValueError(f"replies would have {n_reply} tokens, with a limit of {limit}")

    def client(address: str, prompt: list[int]) -> int:
        with closing(stream_tokens(address, prompt, limit)) as stream:
            return sum(1 for _ in itertools.islice(stream, n_reply))

    prompts = [new_prompt(args.prompt) for _ in range(args.clients)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "report.json"
        with serve(args, "-np", args.clients, "--report-json", path) as address:
            require_tokenizer(address)
            start = time.perf_counter()
            with ThreadPoolExecutor(args.clients) as pool:
                lengths = set(pool.map(client, itertools.repeat(address), prompts))
            seconds = time.perf_counter() - start
        report = json.loads(path.read_text())
    if lengths != {n_reply}:
        raise ValueError(f"a reply ended after {min(lengths)} of {n_reply} tokens")
    print(f"{args.clients} requests of {args.prompt} + {n_reply} tokens, max_tokens {limit}: {seconds:.2f} s")
    counts = ("steps", "tokens_computed", "preemptions")
    print(", ".join(f"{name} {report[name]:,}" for name in counts if name in report))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    uses = parser.add_subparsers(required=True, metavar="use")
    voltaic = Path(__file__).resolve().parents[2] / "build/voltaic"
    for name, measure, context, prompt, text in (
        ("score", measure_score, 65536, 8192, "scoring a prompt, beside its prefill"),
        ("waits", measure_waits, 65536, 32768, "a stream and a short request, during a long prompt"),
        ("crowd", measure_crowd, 16384, 128, "requests that together need twice the context"),
    ):
        use = uses.add_parser(name, help=text)
        use.set_defaults(measure=measure)
        use.add_argument("--flags", required=True, help="for voltaic serve; -m among them")
        use.add_argument("--voltaic", type=Path, default=voltaic)
        use.add_argument("--context", type=int, default=context, help="default: %(default)s")
        use.add_argument("--prompt", type=int, default=prompt, help="its tokens; default: %(default)s")
    uses.choices["crowd"].add_argument("--clients", type=int, default=64)
    uses.choices["crowd"].add_argument("--max-tokens", type=int, help="default: just what each reply needs")
    args = parser.parse_args()
    args.voltaic = args.voltaic.resolve()
    random.seed(1)
    try:
        args.measure(args)
    except (OSError, ValueError) as error:
        sys.exit(f"bench_serving: {error}")


if __name__ == "__main__":
    main()
