#!/usr/bin/env python3
"""Runs `meson test` and ends with the counts of single cmocka cases, where Meson counts programs."""

import argparse
import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

CASE_START = "[ RUN      ]"
CASE_END = re.compile(r"\[ +(OK|SKIPPED|FAILED) +\]")
OUTCOMES = {"OK": "passed", "EXPECTEDFAIL": "passed", "SKIP": "skipped", "SKIPPED": "skipped"}


def count_cases(result: str, output: str) -> Counter[str]:
    """Of one program, from Meson's result for it and its standard output."""
    counts: Counter[str] = Counter()
    for case in output.split(CASE_START)[1:]:
        end = CASE_END.search(case)
        counts[OUTCOMES.get(end[1], "failed") if end else "failed"] += 1
    outcome = OUTCOMES.get(result, "failed")
    # A program can fail outside its cases, as when a sanitizer reports at exit, or have none.
    if not counts or (outcome == "failed" and not counts["failed"]):
        counts[outcome] += 1
    return counts


def run_tests(build: Path, meson_arguments: list[str]) -> Counter[str]:
    log = build / "meson-logs/testlog.json"
    log.unlink(missing_ok=True)
    command = ["meson", "test", "-C", str(build), "--print-errorlogs", *meson_arguments]
    meson = subprocess.run(command, env=os.environ | {"CMOCKA_MESSAGE_OUTPUT": "stdout"}, check=False)

    counts: Counter[str] = Counter()
    for line in log.read_bytes().splitlines() if log.exists() else []:
        program = json.loads(line)
        counts += count_cases(program["result"], program.get("stdout") or "")
    # Such as a build that failed, or a name that matches no test.
    if not counts or (meson.returncode and not counts["failed"]):
        counts["failed"] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured build folder")
    parser.add_argument("meson_arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    counts = run_tests(args.build, args.meson_arguments)
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    sys.exit(1 if counts["failed"] else 0)


if __name__ == "__main__":
    main()
