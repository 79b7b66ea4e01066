#!/usr/bin/env python3
"""Prints what the compiler makes of every constant, struct and field in voltaic.h, as in layout.txt."""

import re
import tempfile
from pathlib import Path

from support import CC, ROOT, run

HEADER = ROOT / "engine/include/voltaic.h"


def declarations() -> str:
    return re.sub(r"/\*.*?\*/", "", HEADER.read_text(encoding="utf-8"), flags=re.DOTALL)


def print_statements(code: str) -> list[str]:
    statements = []
    for body in re.findall(r"\benum\b[^{;]*{(.*?)}", code, re.DOTALL):
        for name in re.findall(r"(?:^|,)\s*(\w+)", body):
            statements.append(f'printf("{name} = %d\\n", {name});')
    for struct, body in re.findall(r"\bstruct (\w+) {(.*?)}", code, re.DOTALL):
        statements.append(f'printf("{struct}: %zu bytes\\n", sizeof({struct}));')
        for field in re.findall(r"(\w+)(?:\[\w+\])?[,;]", body):
            size, offset = f"sizeof((({struct} *)0)->{field})", f"offsetof({struct}, {field})"
            statements.append(f'printf("{struct}.{field}: %zu bytes at %zu\\n", {size}, {offset});')
    return statements


def measure() -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "layout.c"), Path(folder, "layout")
        source.write_text("\n".join(["int main(void) {", *print_statements(declarations()), "}"]))
        run(*CC, "-include", HEADER, "-include", "stdio.h", source, "-o", program)
        return run(program).splitlines()


if __name__ == "__main__":
    print(*measure(), sep="\n")
