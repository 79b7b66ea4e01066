"""The docs quote the source as it is."""

import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class Docs(unittest.TestCase):
    def test_the_example_family_is_quoted_whole(self) -> None:
        source = (ROOT / "engine/model/arch/qwen3.c").read_text(encoding="utf-8")
        self.assertIn(f"```c\n{source}```", (ROOT / "docs/models.md").read_text(encoding="utf-8"))


if __name__ == "__main__":
    unittest.main()
