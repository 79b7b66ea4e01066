"""tools/find-nvcc, on a machine whose only compilers are mocks."""

import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

FIND_NVCC = Path(__file__).resolve().parents[2] / "tools/find-nvcc"
TARGETS = {"12.9": "sm_70 sm_75 sm_90", "13.0": "sm_75 sm_90 sm_100"}
CONDA_GXX = "x86_64-conda-linux-gnu-g++"
CLASH = "mathcalls.h(79): error: exception specification is incompatible"


class FindNvcc(unittest.TestCase):
    def setUp(self) -> None:
        self.home = Path(tempfile.mkdtemp()).resolve()
        self.addCleanup(shutil.rmtree, self.home)
        # A PATH of its own, since a real nvcc may be in /usr/bin.
        (self.home / "bin").mkdir()
        for program in ("bash", "dirname", "mktemp", "realpath", "rm", "sed"):
            (self.home / "bin" / program).symlink_to(str(shutil.which(program)))

    def install(self, place: str, release: str, host: str = "g++") -> str:
        """The mock compiles only with that host compiler."""
        nvcc = self.home / place / "nvcc"
        nvcc.parent.mkdir(parents=True, exist_ok=True)
        nvcc.write_text(
            "#!/bin/sh\ncase $1 in\n"
            f"--version) echo 'Cuda compilation tools, release {release}, V{release}.1' ;;\n"
            f"--list-gpu-code) printf '%s\\n' {TARGETS[release]} ;;\n"
            f"-ccbin) [ \"$2\" = '{host}' ] || {{ echo '{CLASH}' >&2; exit 2; }} ;;\n"
            "*) exit 1 ;;\nesac\n"
        )
        nvcc.chmod(0o755)
        return str(nvcc)

    def install_conda(self, place: str) -> str:
        host = self.home / place / CONDA_GXX
        nvcc = self.install(place, "12.9", str(host))
        host.touch(0o755)
        return nvcc

    def find(self, **variables: str) -> subprocess.CompletedProcess[str]:
        home = str(self.home)
        env = {"HOME": home, "PATH": f"{home}/bin", "VOLTAIC_CUDA_PARENT": f"{home}/local", **variables}
        return subprocess.run([FIND_NVCC], env=env, capture_output=True, text=True, check=False)

    def test_only_cuda_13_says_what_is_needed_and_how_to_get_it(self) -> None:
        nvcc = self.install("bin", "13.0")
        result = self.find()
        self.assertEqual((result.returncode, result.stdout), (1, ""))
        for words in (f"{nvcc} is CUDA 13.0", "needs CUDA 12.x", "cuda-version=12.9", "cuda-toolkit-12-9"):
            self.assertIn(words, result.stderr)

    def test_no_compiler(self) -> None:
        result = self.find()
        self.assertEqual((result.returncode, result.stdout), (1, ""))
        self.assertIn("No nvcc was found", result.stderr)

    def test_each_place_outranks_the_later_ones(self) -> None:
        for place in (".cache/voltaic/cuda-12.9/bin", "local/cuda-12.9/bin", "bin", "my toolkit"):
            nvcc = self.install(place, "12.9")
            result = self.find(NVCC=str(self.home / "my toolkit/nvcc"))
            self.assertEqual((result.returncode, result.stdout), (0, nvcc + "\n"))

    def test_cuda_13_is_passed_over(self) -> None:
        newer, older = self.install("bin", "13.0"), self.install("local/cuda-12.9/bin", "12.9")
        self.assertEqual(self.find(NVCC=newer).stdout, older + "\n")

    def test_one_that_cannot_compile_gives_way_to_conda_and_says_why(self) -> None:
        system = self.install("local/cuda-12.9/bin", "12.9", host="an older g++")
        conda = self.install_conda(".cache/voltaic/cuda-12.9/bin")
        result = self.find()
        self.assertEqual((result.returncode, result.stdout), (0, conda + "\n"))
        self.assertIn(f"{system} cannot compile an empty file with g++:\n    {CLASH}\n", result.stderr)

    def test_only_one_that_cannot_compile_is_reported_once_with_the_remedy(self) -> None:
        result = self.find(NVCC=self.install("bin", "12.9", host="an older g++"))
        self.assertEqual((result.returncode, result.stdout), (1, ""))
        self.assertEqual(result.stderr.count(CLASH), 1)
        self.assertNotIn("No nvcc was found", result.stderr)
        for words in ("glibc up to 2.40", "gxx_linux-64=14", "sysroot_linux-64=2.28"):
            self.assertIn(words, result.stderr)

    def test_the_host_compiler_is_beside_the_file_and_not_the_link(self) -> None:
        nvcc = self.install_conda("my env/bin")
        link = self.home / "bin/nvcc"
        link.symlink_to(nvcc)
        result = self.find()
        self.assertEqual((result.returncode, result.stdout, result.stderr), (0, nvcc + "\n", ""))
        host = subprocess.check_output([FIND_NVCC.with_name("host-compiler"), link], text=True)
        self.assertEqual(host, f"{self.home}/my env/bin/{CONDA_GXX}\n")


if __name__ == "__main__":
    unittest.main()
