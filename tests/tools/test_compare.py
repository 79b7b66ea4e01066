"""tools/bench/compare.py, with mock benchmarks."""

import shlex
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

COMPARE = Path(__file__).resolve().parents[2] / "tools/bench/compare.py"


def bench(speed: float, depth: str = "flags['-d']") -> str:
    script = f"""import json, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
test = dict(n_prompt=int(flags['-p']), n_gen=int(flags['-n']), n_depth=int({depth}))
print(json.dumps([dict(test, avg_ts={speed} * (10 if test['n_prompt'] else 1))]))"""
    return shlex.join([sys.executable, "-c", script])


class Compare(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)

    def compare(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, "-B", str(COMPARE), "figures.json", *arguments]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)

    def test_ratios_are_printed_saved_and_drawn(self) -> None:
        case = ("--case", "a&b.gguf", "pp512", "tg128@64")
        run = self.compare("--voltaic", bench(300), "--peer", bench(200), *case)
        self.assertIn("| a&b | pp512 | 3,000.0 | 2,000.0 | 1.50 |", run.stdout)
        self.assertIn("| a&b | tg128@64 | 300.0 | 200.0 | 1.50 |", run.stdout)
        self.assertEqual(self.compare("--svg", "chart.svg").stdout, run.stdout)
        chart = ElementTree.parse(self.folder / "chart.svg")
        ours, peer = (float(bar.attrib["width"]) for bar in chart.findall("{*}rect")[-2:])
        self.assertAlmostEqual(ours / peer, 1.5, places=2)

    def test_a_long_title_is_wrapped_above_the_bars(self) -> None:
        title = " ".join(["Volta"] * 40)
        programs = ("--voltaic", bench(1), "--peer", bench(1))
        self.compare(*programs, "--case", "m", "tg8", "--title", title, "--svg", "chart.svg")
        chart = ElementTree.parse(self.folder / "chart.svg")
        lines = chart.findall("{*}text[@font-weight='bold']")
        self.assertEqual(len(lines), 3)
        self.assertEqual(" ".join(line.text or "" for line in lines), title)
        self.assertLess(int(lines[-1].attrib["y"]), int(chart.findall("{*}rect")[1].attrib["y"]))

    def test_a_peer_that_ignores_the_depth_is_refused(self) -> None:
        run = self.compare("--voltaic", bench(1), "--peer", bench(1, depth="0"), "--case", "m", "tg8@64")
        self.assertEqual(run.returncode, 1)
        self.assertIn("did not run exactly the test asked for", run.stderr)


if __name__ == "__main__":
    unittest.main()
