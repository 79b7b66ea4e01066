"""Each folder includes only from those above it, and only kernels/cuda/ sees CUDA."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LAYERS = ["gguf", "kernels", "loader", "sched", "engine"]
INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])([^>"]+)', re.MULTILINE)
CUDA_SYSTEM_HEADER = re.compile(r"cuda|cublas|cub/|thrust/|nvml|nvtx|mma\.h|cooperative_groups")


def is_allowed(source: Path, bracket: str, header: str) -> bool:
    """`source` is relative to the root."""
    folder = source.parts[0]
    is_cuda = header.endswith(".cuh") or (bracket == "<" and CUDA_SYSTEM_HEADER.match(header))
    if ".." in header or (is_cuda and not source.is_relative_to("kernels/cuda")):
        return False
    if bracket == "<" and not any((ROOT / path / header).exists() for path in (".", "engine/include")):
        return True
    if folder == "cli":
        return header == "voltaic.h" or (ROOT / "cli" / header.removeprefix("cli/")).exists()
    return header.partition("/")[0] in LAYERS[: LAYERS.index(folder) + 1]


class Includes(unittest.TestCase):
    def test_sources_keep_the_rules(self) -> None:
        for folder in [*LAYERS, "cli"]:
            sources = [
                path for path in (ROOT / folder).rglob("*") if path.suffix in (".c", ".h", ".cu", ".cuh")
            ]
            self.assertTrue(sources, f"{folder} has no sources")
            for path in sources:
                source = path.relative_to(ROOT)
                for bracket, header in INCLUDE.findall(path.read_text(encoding="utf-8")):
                    with self.subTest(source=str(source), header=header):
                        self.assertTrue(is_allowed(source, bracket, header))

    def test_each_kind_of_breach_is_caught(self) -> None:
        for source, line in [
            ("gguf/a.c", '#include "kernels/ops.h"'),
            ("sched/a.c", "#include <engine/include/voltaic.h>"),
            ("loader/a.c", '#include "gguf/../sched/a.h"'),
            ("gguf/a.c", '#include "error.h"'),
            ("engine/a.c", '#include "cli/a.h"'),
            ("cli/a.c", '#include "gguf/error.h"'),
            ("cli/a.c", '#include "tokenizer.h"'),
            ("cli/a.c", "#include <engine/text/text_stream.h>"),
            ("kernels/cpu/a.c", "  # include <cuda_runtime.h>"),
            ("sched/a.c", '#include "kernels/cuda/a.cuh"'),
        ]:
            with self.subTest(source=source, line=line):
                self.assertFalse(is_allowed(Path(source), *INCLUDE.findall(line)[0]))


if __name__ == "__main__":
    unittest.main()
