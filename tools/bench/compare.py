#!/usr/bin/env python3
"""Runs `voltaic bench` and a llama-bench in turn on the same files, and prints the ratios.

    tools/bench/compare.py figures.json --svg chart.svg --title "V100, F16 KV" --peer "llama-bench -fa 1" \\
        --case qwen35-9b.gguf pp8192 tg128 tg128@32768 --case llama-8b.gguf pp512

Without --case it runs nothing, and prints and draws the figures that the JSON file holds.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from chart import Comparison, draw_chart


@dataclass(frozen=True)
class Test:
    n_prompt: int
    n_gen: int
    n_depth: int


def parse_test(name: str) -> Test:
    match = re.fullmatch(r"(pp|tg)([1-9]\d*)(?:@(\d+))?", name)
    if not match:
        raise ValueError(f"{name} is not a test such as pp512 or tg128@32768")
    n_tokens, depth = int(match[2]), int(match[3] or 0)
    return Test(n_tokens, 0, depth) if match[1] == "pp" else Test(0, n_tokens, depth)


def measure(program: str, model: str, test: Test, repetitions: int) -> float:
    """Tokens a second. Both programs take the same flags and print the same JSON."""
    flags = {"-m": model, "-p": test.n_prompt, "-n": test.n_gen, "-d": test.n_depth, "-r": repetitions}
    command = [*shlex.split(program), *(str(word) for flag in flags.items() for word in flag), "-o", "json"]
    results = json.loads(subprocess.check_output(command))
    if len(results) != 1 or not asdict(test).items() <= results[0].items():
        raise ValueError(f"{shlex.join(command)} did not run exactly the test asked for")
    return float(results[0]["avg_ts"])


def print_row(row: Comparison) -> None:
    print(
        f"| {row.model} | {row.test} | {row.voltaic:,.1f} | {row.peer:,.1f} | {row.ratio:.2f} |", flush=True
    )


def run_cases(args: argparse.Namespace) -> None:
    plan = [(model, name, parse_test(name)) for model, *names in args.case for name in names]
    rows = []
    for model, name, test in plan:
        speeds = [measure(program, model, test, args.repetitions) for program in (args.voltaic, args.peer)]
        rows.append(Comparison(Path(model).stem, name, *speeds))
        print_row(rows[-1])
        # Saved as it goes, so that a failure keeps the figures before it.
        figures = {"title": args.title, "repetitions": args.repetitions, "rows": list(map(asdict, rows))}
        args.figures.write_text(json.dumps(figures, indent=1) + "\n")


def compare(args: argparse.Namespace) -> None:
    print("| Model | Test | voltaic, t/s | Peer, t/s | Ratio |\n|---|---|---:|---:|---:|", flush=True)
    if args.case:
        run_cases(args)
    figures = json.loads(args.figures.read_bytes())
    rows = [Comparison(**row) for row in figures["rows"]]
    if not args.case:
        for row in rows:
            print_row(row)
    if args.svg:
        args.svg.write_text(draw_chart(figures["title"], rows), encoding="utf-8")


def main() -> None:
    ours = shlex.join([str(Path(__file__).resolve().parents[2] / "build/voltaic"), "bench"])
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("figures", type=Path, help="the JSON file")
    parser.add_argument("--case", action="append", nargs="+", metavar=("MODEL", "TEST"), help="may repeat")
    parser.add_argument("--peer", metavar="COMMAND", help="a llama-bench, with any flags of its own")
    parser.add_argument("--voltaic", metavar="COMMAND", default=ours, help="default: build/voltaic bench")
    parser.add_argument("-r", "--repetitions", type=int, default=3)
    parser.add_argument("--title", default="Tokens a second", help="name the card and the peer's build here")
    parser.add_argument("--svg", type=Path, help="where to draw the chart")
    args = parser.parse_args()
    if args.case and (not args.peer or any(len(case) < 2 for case in args.case)):
        parser.error("--case needs a model, at least one test, and --peer")
    try:
        compare(args)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"compare: {error}")


if __name__ == "__main__":
    main()
