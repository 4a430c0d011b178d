"""From a service's misses to a host with no compiler, as docs/shipping.md has it."""

import os
import re
import shutil
import subprocess

import numpy as np

from tests.support.harness import KILN, ROOT, MockCase, load, safetensors, snippets

NO_COMPILER = {"KILN_NVRTC": "/nowhere", "KILN_CXX": "/nowhere"}
NOBODY = 65534


class Shipping(MockCase):
    def run_on(self, device, size, *more, **options):
        np.save(self.folder / "x.npy", np.arange(size, dtype="f4"))
        words = "run", "test.valley", "width=1", "--in", "x=x.npy", "--out", self.out, "--device", device
        return self.report(*words, *more, **options)

    def test_the_whole_path_gives_right_answers_on_the_simulator(self):
        for size in 100, 1000:
            served = self.run_on("sim", size, KILN_MODE="nearest")
            self.assertEqual((served["origin"], served["timed"]), ("default", 0))
        self.assertEqual(self.report("tune", "--misses", "--device", "sim")["tuned"], 2)
        self.assertEqual(self.report("db", "list")["misses"], [])
        self.assertEqual(self.report("db", "export", "shipped.db", "--binaries", **NO_COMPILER)["binaries"], 2)

        self.write("w.txt", "test.valley width=1 N=128\ntest.valley width=1 N=512..1024\n")
        faults = self.report("db", "verify", "--db", "shipped.db", "--workload", "w.txt", status=1)["faults"]
        self.assertEqual([(row["line"], row["key"]) for row in faults], [(2, "test.valley N=512 width=1")])

        host = {"KILN_MODE": "frozen", "KILN_DB": "none/kiln.db", "KILN_DB_PATH": "shipped.db", **NO_COMPILER}
        served = self.run_on("sim", 777, **host)
        self.assertEqual((served["origin"], served["compiled"]), ("shipped", 0))
        np.testing.assert_array_equal(load(self.out)["y"], 2 * np.arange(777))

    def test_an_export_has_what_served_from_a_pretuned_winner_or_with_no_knobs(self):
        self.kiln("tune", "test.valley", "width=1,2", "N=100", "--db", "all.db")
        self.kiln("db", "export", "pretuned.db", "--db", "all.db")
        self.write("w.txt", "test.valley width=1 N=100\ntest.tiles\n")
        for name, workload in ("whole.db", ()), ("chosen.db", ("--workload", "w.txt")):
            if workload:
                self.edit_op("10 + distance", "30 + distance")  # which makes the pretuned winner stale
            for problem in ("test.valley", "width=1", "N=100"), ("test.tiles",):
                self.kiln("bench", *problem, "--mode", "nearest", KILN_DB_PATH="pretuned.db")
            done = self.kiln("db", "export", name, "--binaries", *workload, KILN_DB_PATH="pretuned.db")
            self.assertNotIn("no winner", done.stderr)
            self.kiln("db", "verify", "--workload", "w.txt", "--binaries", "--db", name)

    def test_a_read_only_host_with_a_driver_and_no_nvrtc(self):
        self.kiln("tune", "test.valley", "width=1", "N=100")
        self.kiln("db", "export", "--out", "shipped.db", "--binaries")
        self.assertEqual((self.folder / "shipped.db").stat().st_mode & 0o222, 0)
        np.save(self.folder / "x.npy", np.ones(99, "f4"))
        shutil.copy(KILN, self.folder / "kiln")
        (self.folder / "out").mkdir()
        (self.folder / "out").chmod(0o777)
        self.folder.chmod(0o555)
        self.addCleanup(self.folder.chmod, 0o700)
        before = set(self.folder.iterdir())
        places = {"HOME": str(self.folder), "TMPDIR": str(self.folder), "XDG_CACHE_HOME": "", "KILN_MODE": "frozen"}
        for database in {"KILN_DB": "", "KILN_DB_PATH": "shipped.db"}, {"KILN_DB": "shipped.db"}:
            done = subprocess.run(
                ["./kiln", "run", "test.valley", "width=1", "--in", "x=x.npy", "--out", "out/y.safetensors"],
                env=self.environment(**places, **database, **NO_COMPILER),
                user=NOBODY if os.geteuid() == 0 else None,
                cwd=self.folder,
                capture_output=True,
                text=True,
                check=False,
            )
            self.assertEqual((done.returncode, done.stderr), (0, ""))
        self.assertEqual(set(self.folder.iterdir()), before)

    def test_text_becomes_a_file_with_binaries_where_there_is_no_gpu(self):
        self.kiln("tune", "conv.forward", "N=50", "Ci=16", "--config", "engine=mma,tile_m=32,stages=2,split_k=1")
        self.kiln("db", "export", "winners.json")
        real = {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""), "KILN_NVRTC": "", "KILN_DB": "build.db"}
        self.kiln("db", "import", "winners.json", **real)
        self.fails(1, "1 fault", "db", "verify", "--binaries", **real)
        self.fails(1, "NVRTC was not found", "db", "export", "shipped.db", "--binaries", **{**real, **NO_COMPILER})
        self.assertEqual(self.report("db", "export", "shipped.db", "--binaries", **real)["compiled"], 2)
        self.assertEqual(
            self.sql("SELECT DISTINCT substr(bytes, 1, 4) FROM binaries", db="shipped.db"), [(b"\x7fELF",)]
        )
        self.kiln("db", "verify", "conv.forward", "N=64", "Ci=16", "--db", "shipped.db", "--device", "cuda")

    def test_a_launch_record_gives_the_same_result_with_no_source(self):
        problem, plain = ["gemm", "N=64", "K=512", "dtype=f16", "--device", "sim"], {"KILN_OP_PATH": ""}
        self.kiln(
            "tune",
            *problem,
            "M=40",
            "--config",
            "engine=wgmma,split_k=2,tile_m=64,tile_n=64,stages=4",
            "--effort=quick",
        )
        self.kiln("db", "export", "shipped.db", "--binaries", **plain)
        a, b = (np.random.default_rng(rows).standard_normal((rows, 512)).astype("f2") for rows in (33, 64))
        words = "run", *problem, "--in", self.write("in.safetensors", safetensors({"a": a, "b": b})), "--out", self.out
        host = {"KILN_MODE": "frozen", "KILN_DB": "", "KILN_DB_PATH": "shipped.db", **NO_COMPILER}

        def by_record(**env):
            self.out.unlink(missing_ok=True)
            said = self.kiln(*words, "--verbose", **host, **env).stderr
            self.assert_close(*load(self.out).values(), a.astype("f8") @ b.T, 1e-3)
            return "its launch record serves" in said

        self.assertTrue(by_record(**plain))
        self.assertFalse(by_record(), "a file on the op path could have changed the plan")
        (self.folder / "shipped.db").chmod(0o644)
        self.sql("UPDATE binaries SET bytes = 'x' WHERE compiler LIKE 'Kiln %'", db="shipped.db")
        self.assertFalse(by_record(**plain))

    def test_verify_knows_devices_and_changed_templates(self):
        self.kiln("tune", "test.valley", "N=1,2", MOCK_GPUS="A")
        self.kiln("tune", "test.valley", "N=1", MOCK_GPUS="B")
        self.write("w.txt", "test.valley N=1,2")
        words = "db", "verify", "--workload", "w.txt"
        self.assertEqual([row["device"] for row in self.report(*words, status=1)["faults"]], ["B"])
        self.kiln(*words, "--device", "cuda", MOCK_GPUS="A")
        self.fails(1, "2 faults", *words, "--device", "cuda", MOCK_GPUS="C")

        self.kiln("db", "export", "bare.db")
        self.edit_op("2 * scratch[i]", "scratch[i] * 2")
        self.assertEqual(self.report("db", "verify", "--db", "bare.db")["stale"], 3)
        self.assertIn("a binary is missing", self.kiln("db", "verify", status=1).stdout)
        self.assertIn("3 winners are stale", self.kiln("db", "export", "bare.db", "--binaries").stderr)
        self.kiln("db", "verify", "--db", "bare.db")
        self.write("empty.db", "")
        self.fails(1, "2 faults", *words, "--db", "empty.db")
        self.fails(1, "1 fault", "db", "verify", "--db", "empty.db")
        self.fails(1, "1 fault", "db", "verify", "--db", "bare.db", "--device", "sim")

    def test_comments_and_moved_lines_cost_no_winner_and_no_binary(self):
        self.kiln("tune", "test.valley")
        self.kiln("db", "export", "shipped.db", "--binaries")
        self.edit_op("local KERNEL", "-- One more line.\nlocal KERNEL")
        self.edit_op("    if (i < N) scratch", "    // Doubles x.\n\n      if (i < N)  /* in bounds */\n    scratch")
        self.assertEqual(self.report("db", "verify", "--db", "shipped.db")["stale"], 0)
        host = {"KILN_DB": "", "KILN_DB_PATH": "shipped.db", "KILN_NVRTC": "/nowhere"}
        self.write("x.safetensors", safetensors({"x": np.ones(1000, "f4")}))
        report = self.report("run", "test.valley", "--in", "x.safetensors", "--out", self.out, **host)
        self.assertEqual((report["origin"], report["compiled"]), ("shipped", 0))

    def test_after_a_new_version_of_the_space(self):
        self.kiln("tune", "test.valley")
        self.edit_op("version = 1", "version = 2")
        self.kiln("tune", "--stale")
        self.assertEqual(self.report("db", "verify")["retired"], 1)
        done = self.kiln("db", "export", "shipped.db", "--binaries")
        self.assertEqual((done.stderr, self.sql("SELECT space FROM winners", db="shipped.db")), ("", [(2,)]))

    def test_a_leftover_winner_with_no_binary_gives_way_to_the_shipped_one(self):
        self.kiln("tune", "test.valley", "N=9", "--db", "tuned.db")
        self.kiln("db", "export", "shipped.db", "--binaries", "--db", "tuned.db")
        self.kiln("tune", "test.valley", "N=9", "--config", "a=1", KILN_DB_LIMIT="0")
        np.save(self.folder / "x.npy", np.ones(9, "f4"))
        words = "run", "test.valley", "--in", "x=x.npy", "--out", self.out, "--mode", "frozen"
        self.assertEqual(self.report(*words, KILN_DB_PATH="shipped.db", **NO_COMPILER)["origin"], "shipped")

    def test_export_chooses_by_workload_and_harms_no_file(self):
        self.kiln("tune", "test.valley", "N=1..4")
        self.write("w.txt", "test.valley N=2")
        self.assertEqual(self.report("db", "export", "part.db", "--workload", "w.txt")["winners"], 1)
        before = (self.folder / "part.db").read_bytes()
        self.fails(2, "on the path with --ops", "db", "export", "part.db", "--binaries", KILN_OP_PATH="")
        self.assertEqual((self.folder / "part.db").read_bytes(), before)
        for line, message in {
            "": "needs a file to write",
            "./kiln.db": "is the database; write",
            "kiln.db out.db": "writes one file",
            "out.json --binaries": "text cannot hold",
            "no/such/out.db": "No such file",
            "kiln.db --force": "is the database; write",
            "w.txt --force --workload ./w.txt": "is the workload",
            "w.txt": "is no earlier export",
            "kiln.db --db part.db": "is no earlier export",
            "ops": "not a regular file",
            "out.db --db gone.db": "No such file",
        }.items():
            self.fails(2, message, "db", "export", *line.split())
        self.write("w.txt", "test.valley N=2,99")
        self.assertIn("1 of the workload's", self.kiln("db", "export", "part.db", "--workload", "w.txt").stderr)

    def test_export_replaces_an_export_and_no_backup(self):
        self.kiln("tune", "test.valley", "width=1")
        for name in "shipped.db", "grown.db", "backup.json":
            self.kiln("db", "export", name)
        shutil.copy(self.database, self.folder / "backup.db")
        self.kiln("db", "import", "backup.json", "--db", "imported.db")
        (self.folder / "grown.db").chmod(0o644)
        self.kiln("tune", "test.valley", "width=1", "N=5", "--db", "grown.db")
        for name in "backup.db", "imported.db", "grown.db", "backup.json":
            backup = self.folder / name
            backup.chmod(0o440)
            before = backup.read_bytes()
            self.fails(2, "force that (--force)", "db", "export", name)
            self.assertEqual(backup.read_bytes(), before)
            self.kiln("db", "export", name, "--force")
            self.assertEqual(backup.stat().st_mode & 0o777, 0o440)

        self.fails(2, "is a shipped database", "db", "export", "shipped.db", KILN_DB_PATH="./shipped.db")
        (self.folder / "shipped.db").chmod(0o400)
        self.kiln("db", "export", "shipped.db")
        self.assertEqual((self.folder / "shipped.db").stat().st_mode & 0o777, 0o400)

    def test_a_read_only_database_is_not_written_even_by_root(self):
        self.kiln("tune", "test.valley", "width=1")
        backup = self.folder / "backup.db"
        shutil.copy(self.database, backup)
        backup.chmod(0o444)
        before = backup.read_bytes()
        self.fails(2, "is read-only", "db", "prune", "--db", backup)
        self.fails(2, "is read-only", "db", "import", "kiln.db", "--db", backup)
        self.fails(1, "is read-only", "tune", "test.valley", "--db", backup)
        self.fails(0, "going on without it", "bench", "test.valley", "--db", backup)
        self.assertEqual(backup.read_bytes(), before)

    def test_the_slurm_script_with_a_stand_in_for_sbatch(self):
        sbatch = """#!/bin/bash
            tasks=0
            while [[ $1 == -* ]]; do [[ $1 == --array=0-* ]] && tasks=${1#*0-}; shift; done
            for task in $(seq 0 "$tasks"); do SLURM_ARRAY_TASK_ID=$task "$@" >&2 || exit; done
            echo 1"""
        self.write("bin/sbatch", sbatch).chmod(0o755)
        self.write("w.txt", "test.valley N=1..16")
        path = os.pathsep.join([str(self.folder / "bin"), os.path.dirname(KILN), os.environ["PATH"]])
        subprocess.run(
            [ROOT / "examples/tune.sbatch", "w.txt", "all.db", "3", "--effort", "quick"],
            env=self.environment(PATH=path),
            cwd=self.folder,
            capture_output=True,
            check=True,
        )
        self.assertEqual(self.sql("SELECT count(*), max(effort) FROM winners", db="all.db"), [(5, 1)])

    def test_the_manuals_commands_and_workload(self):
        page = "docs/shipping.md"
        self.write("model.txt", snippets(page, "text")[0])
        self.assertGreater(self.report("tune", "--workload", "model.txt", "--budget", 1e-9)["left"], 10)
        self.write("model.txt", "test.valley N=1,2")
        self.kiln("bench", "test.valley", "--mode", "nearest", "--db", "service.db")
        commands = re.findall(r"^kiln ([^#\n]*)", snippets(page, "sh")[1], re.MULTILINE)
        for command in commands:
            self.kiln(*command.split())
        self.assertEqual(len(self.winners("shipped.db")), 3)


class Compilers(MockCase):
    """The mock driver is of CUDA 12."""

    def chosen(self, *versions, named=None):
        folder = self.folder / "+".join(versions)
        for version in versions:
            library = folder / f"nvrtc-{version}" / f"libnvrtc.so.{version[:2]}"
            library.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.folder / "driver/libcuda.so.1", library)
        report = self.report("doctor", KILN_NVRTC=str(folder / (named or "*")), KILN_CXX="/nowhere")
        return next(row["detail"] for row in report["parts"] if row["part"] == "nvrtc")

    def test_the_driver_decides_which_nvrtc(self):
        self.assertRegex(self.chosen("12.9", "13.0"), "^12.9 at")
        self.assertRegex(self.chosen("13.0"), "of a later CUDA than the driver.*nvidia-cuda-nvrtc-cu12")
        self.assertRegex(self.chosen("13.0", named="nvrtc-13.0/libnvrtc.so.13"), "^13.0 at.*driver is too old")
        self.assertIn("is not NVRTC 12.1 or later", self.chosen("12.0"))
