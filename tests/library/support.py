"""What the tests of the library's packaging share."""

import os
import shlex
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "docs/examples"
FIXTURES = ROOT / "tests/fixtures"
PROMPT = "once upon a time there was a little café"
CC = shlex.split(os.environ.get("CC", "cc"))
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
NO_CARDS = {"CUDA_VISIBLE_DEVICES": ""}


def skip_program(reason: str) -> NoReturn:
    """Meson would count unittest's own skips as passes."""
    print(reason)
    sys.exit(77)


def attempt(
    *command: str | Path, cwd: Path | None = None, env: dict[str, str] | None = None
) -> subprocess.CompletedProcess[bytes]:
    # Meson points the library path at the build folder, and a git hook points git at the checkout.
    left_out = ("LD_LIBRARY_PATH", "GIT_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(left_out)}
    return subprocess.run(command, cwd=cwd, env=inherited | (env or {}), capture_output=True, check=False)


def run(*command: str | Path, cwd: Path | None = None, env: dict[str, str] | None = None) -> str:
    """The output of a command that must succeed."""
    result = attempt(*command, cwd=cwd, env=env)
    if result.returncode:
        output = (result.stdout + result.stderr).decode(errors="replace")
        raise AssertionError(f"{shlex.join(map(str, command))} exited with {result.returncode}:\n{output}")
    return result.stdout.decode()


def built_voltaic() -> Path:
    return Path(os.environ["VOLTAIC_BUILD"]) / "voltaic"


def expected_text(model: Path, env: dict[str, str] | None = None) -> str:
    """What the examples named `generate` must print for PROMPT."""
    return run(built_voltaic(), "run", "-m", model, "-p", PROMPT, "-n", "64", "--seed", "1", env=env)


class TestInFolder(unittest.TestCase):
    """Its cases share a temporary folder, outside the checkout."""

    folder: Path
    maxDiff = None

    @classmethod
    def setUpClass(cls) -> None:
        temporary = tempfile.TemporaryDirectory()
        cls.addClassCleanup(temporary.cleanup)
        cls.folder = Path(temporary.name)
