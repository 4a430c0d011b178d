"""What the tests of installing share. Everything happens in a folder outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KILN = os.path.abspath(os.environ.get("KILN", "build/kiln"))
PRETUNED = "conv.forward N=4 Ci=128 dtype=f16"  # the README's, on the simulator
FROZEN = {"KILN_MODE": "frozen", "KILN_DB": "/dev/null/none"}


def output(*command, cwd=None, **env):
    done = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, cwd=cwd, env=os.environ | env, check=False
    )
    if done.returncode:
        raise AssertionError(f"{command} exited with {done.returncode}\n{done.stdout}{done.stderr}")
    return done.stdout


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


class Case(unittest.TestCase):
    """Has a `repository` of the working tree, in which one winner is pretuned."""

    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.folder = Path(folder.name)
        cls.repository = cls.folder / "kiln"
        for name in output("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
            if (ROOT / name).exists():
                (cls.repository / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, cls.repository / name)

        database = "--db", cls.folder / "tuned.db"
        output(KILN, "tune", *PRETUNED.split(), "--device", "sim", "--budget", "0.01", *database)
        output(KILN, "db", "export", cls.repository / "tunedb/pretuned/sim.json", *database)
        git = "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
        for words in ("init", "--initial-branch=main"), ("add", "."), ("commit", "--message=all"):
            output(*git, *words, cwd=cls.repository)

    def assert_pretuned(self, command):
        report = output(command, "bench", *PRETUNED.split(), "--device", "sim", "--json", cwd=self.folder, **FROZEN)
        self.assertIn('"origin": "shipped"', report)


def main():
    unittest.main(argv=sys.argv[:1] + sys.argv[2:])
