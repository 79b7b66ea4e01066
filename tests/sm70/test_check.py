"""check_sm70.py finds each kind of fault. NVCC names the compiler, and NVCC_HOST its host compiler."""

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import check_sm70
from check_sm70 import Kernel, find_faults


def check_compiled(gencode: str) -> subprocess.CompletedProcess[str]:
    nvcc, source = os.environ["NVCC"], Path(__file__).with_name("faults.cu")
    with tempfile.TemporaryDirectory() as folder:
        code = f"{folder}/faults.o"
        flags = ["-ccbin", os.environ["NVCC_HOST"], "-Wno-deprecated-gpu-targets", "-gencode", gencode]
        subprocess.run([nvcc, *flags, "-c", source, "-o", code], check=True)
        command = [sys.executable, check_sm70.__file__, nvcc, code]
        return subprocess.run(command, capture_output=True, text=True, check=False)


class Check(unittest.TestCase):
    def test_faults_in_compiled_code(self) -> None:
        result = check_compiled("arch=compute_70,code=[sm_70,sm_90,compute_70]")
        self.assertEqual(result.returncode, 1)
        self.assertEqual(
            result.stdout.splitlines(),
            [
                "indexes_an_array uses 256 bytes of local memory",
                "too_much_shared is tuned for 3 blocks an SM, but 32772 bytes of shared memory allow 2",
                "unbounded declares no __launch_bounds__",
                "uses_tensor_cores uses tensor cores",
                "6 kernels, 4 faults",
            ],
        )

    def test_code_for_a_later_chip_alone(self) -> None:
        result = check_compiled("arch=compute_70,code=[sm_90,compute_70]")
        self.assertEqual(result.returncode, 1)
        self.assertIn("no sm_70 code", result.stderr)

    def test_registers_and_threads(self) -> None:
        """ptxas keeps to the bounds where it can, so these kernels are made up."""
        for registers, threads, most_blocks, limit in [
            (128, 256, 2, "128 registers"),
            (129, 256, 1, "129 registers"),
            (81, 256, 2, "81 registers"),  # rounded up to 88
            (200, 96, 2, "200 registers"),  # two warps a scheduler, though the SM has registers for ten
            (16, 1024, 2, "1024 threads"),
            (16, 32, 32, "32 threads"),
        ]:
            with self.subTest(registers=registers, threads=threads):
                self.assertEqual(find_faults(Kernel("", registers, 0, 0, threads, most_blocks, False)), [])
                self.assertEqual(
                    find_faults(Kernel("", registers, 0, 0, threads, most_blocks + 1, False)),
                    [f"is tuned for {most_blocks + 1} blocks an SM, but {limit} allow {most_blocks}"],
                )


if __name__ == "__main__":
    unittest.main()
