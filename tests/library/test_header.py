"""voltaic.h stands alone, and keeps the layout and the calls that programs were compiled against."""

import re
import shutil
import unittest
from pathlib import Path

import layout
from support import CC, STRICT, TestInFolder, run

HERE = Path(__file__).parent


class Header(TestInFolder):
    def test_compiles_alone_and_twice(self) -> None:
        shutil.copy(layout.HEADER, self.folder)
        source = self.folder / "twice"
        source.write_text('#include "voltaic.h"\n' * 2)
        for language, standard in [("c", "c99"), ("c", "c11"), ("c++", "c++11"), ("c++", "c++20")]:
            with self.subTest(standard=standard):
                run(*CC, "-x", language, f"-std={standard}", *STRICT, "-fsyntax-only", source)

    def test_structs_have_no_padding(self) -> None:
        """A later field could land in it, and would then be read from an older program's garbage."""
        run(*CC, "-x", "c", "-Wpadded", "-Werror", "-fsyntax-only", layout.HEADER)

    def test_layout_is_the_listed_one(self) -> None:
        self.assertEqual(layout.measure(), (HERE / "layout.txt").read_text().splitlines())

    def test_declares_the_listed_calls(self) -> None:
        declared = re.findall(r"^VOLTAIC_API [^(]*?(\w+)\(", layout.declarations(), re.MULTILINE)
        self.assertEqual(sorted(declared), (HERE / "symbols.txt").read_text().split())


if __name__ == "__main__":
    unittest.main()
