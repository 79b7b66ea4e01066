"""Builds from a git URL as a Meson subproject, and from the archive that `meson dist` makes."""

import json
import shutil
import unittest
from pathlib import Path

from support import EXAMPLES, FIXTURES, NO_CARDS, PROMPT, ROOT, TestInFolder, expected_text, run, skip_program

MODEL = FIXTURES / "llama.gguf"
PARENT = """project('parent', 'c')
executable('generate', 'generate.c', dependencies: dependency('voltaic'), install: true)
"""
WRAP = """[wrap-git]
url = {url}
revision = HEAD

[provide]
dependency_names = voltaic
"""


class FromSource(TestInFolder):
    repository: Path

    @classmethod
    def setUpClass(cls) -> None:
        """Both ways start from a commit, so the working tree is committed to a repository of its own."""
        super().setUpClass()
        cls.repository = cls.folder / "voltaic"
        listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        for name in run("git", "-c", f"safe.directory={ROOT}", *listing, cwd=ROOT).split("\0"):
            if (ROOT / name).is_file():
                (cls.repository / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, cls.repository / name)
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for arguments in (["init"], ["add", "."], ["commit", "--message=Snapshot"]):
            run(*git, *arguments, cwd=cls.repository, env={"GIT_CONFIG_GLOBAL": "/dev/null"})

    def test_subproject(self) -> None:
        parent = self.folder / "parent"
        (parent / "subprojects").mkdir(parents=True)
        (parent / "subprojects/voltaic.wrap").write_text(WRAP.format(url=self.repository.as_uri()))
        (parent / "meson.build").write_text(PARENT)
        shutil.copy(EXAMPLES / "generate.c", parent)
        # Forced, in case this machine has a voltaic installed.
        options = ["--force-fallback-for=voltaic", "-Dvoltaic:cuda=disabled", "--buildtype=plain"]
        run("meson", "setup", "build", *options, cwd=parent)

        for kind in ("shared", "static"):
            with self.subTest(kind=kind):
                run("meson", "configure", "build", f"-Dvoltaic:default_library={kind}", cwd=parent)
                run("ninja", "-C", "build", cwd=parent)
                program = parent / "build/generate"
                self.assertEqual(run(program, MODEL, PROMPT), expected_text(MODEL, NO_CARDS))
                self.assertEqual("libvoltaic" in run("readelf", "--dynamic", program), kind == "shared")

                build = json.loads(run("meson", "introspect", "build", "--all", cwd=parent))
                programs = [target["name"] for target in build["targets"] if target["type"] == "executable"]
                self.assertEqual((programs, build["tests"]), (["generate"], []))
                installed = {Path(path).name.partition(".so")[0] for path in build["installed"].values()}
                self.assertEqual(installed, {"generate", "libvoltaic"} if kind == "shared" else {"generate"})

    def test_dist_archive(self) -> None:
        options = ["-Dcuda=disabled", "--buildtype=plain"]
        run("meson", "setup", "build", *options, "-Dtests=disabled", cwd=self.repository)
        run("meson", "dist", "-C", "build", "--no-tests", "--formats=gztar", cwd=self.repository)
        (archive,) = self.repository.glob("build/meson-dist/*.tar.gz")
        run("tar", "-xf", archive, "-C", self.folder)
        source = self.folder / archive.name.removesuffix(".tar.gz")

        # Setting up the tests shows that their sources are there too.
        run("meson", "setup", "build", *options, "-Dtests=enabled", cwd=source)
        run("ninja", "-C", "build", "voltaic", "engine/include/libvoltaic.a", cwd=source)
        model = source / MODEL.relative_to(ROOT)
        text = run(source / "build/voltaic", "run", "-m", model, "-p", PROMPT, "-n", "64", "--seed", "1")
        self.assertEqual(text, expected_text(MODEL, NO_CARDS))


if __name__ == "__main__":
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        skip_program("this needs git, and a git checkout")
    unittest.main()
