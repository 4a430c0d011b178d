"""The command line: usage, problem strings, reports and what is missing on a machine."""

import sqlite3

import numpy as np
from harness import Case, main

SUBCOMMANDS = "ops", "emit", "compile", "run", "check", "tune", "bench", "db", "doctor"


class Usage(Case):
    def test_help(self):
        overview = self.kiln("--help").stdout
        for name in SUBCOMMANDS:
            self.assertIn(f"\n  {name} ", overview)
            self.assertIn("--json", self.kiln(name, "--help").stdout)
        for action in "list", "show", "merge", "import", "export", "verify", "prune":
            self.assertIn(f"\n  db {action} ", self.kiln("db", "--help").stdout)
            self.assertIn(f"usage: kiln db {action} ", self.kiln("db", "--db", "any", action, "--help").stdout)
        self.assertRegex(self.kiln("--version").stdout, r"^kiln \d+\.\d+\.\d+\n$")

    def test_bad_usage(self):
        for line, message in {
            "": "usage:",
            "bake": "unknown subcommand 'bake'",
            "emit": "needs an op",
            "emit conv.forward --fast": "no option --fast",
            "emit conv.forward -xy": "no option -xy",
            "bench conv.forward --device cpu --config stages=2": "has no configs",
            "emit conv.forward --arch": "--arch needs a value",
            "emit conv.forward --arch sm_75": "sm_80 or later",
            "run conv.forward": "needs --out",
            "check conv.forward --sample 1.5": "whole number",
            "check conv.forward --device cpu": "check on cuda or sim",
            "tune conv.forward --budget soon": "--budget is 'soon'",
            "bench conv.forward --mode hot": "unknown mode 'hot'",
            "tune conv.forward N=0 --device sim": "nothing to time",
            "db drop": "unknown action 'drop'",
            "db list --db gone.db": "No such file",
        }.items():
            self.fails(2, message, *line.split())
        self.fails(2, "KILN_MODE: unknown mode", "doctor", KILN_MODE="hot")

    def test_bad_problems(self):
        for line, message in {
            "conv.froward": "unknown op 'conv.froward'; did you mean 'conv.forward'?",
            "conv.terrain": "unknown op",
            "lib.expr": "unknown op",
            "../conv/forward": "unknown op",
            "N=5": "must start with the name of an op",
            "conv.forward tf23=true": "unknown attribute 'tf23'; did you mean 'tf32'?",
            "conv.forward with=bais": "unknown tensor 'bais'; did you mean 'bias'?",
            "conv.forward tf32": "expected name=value",
            "conv.forward tf32=maybe": "expected true or false",
            "conv.forward dtype=f64": "expected one of f16, bf16, f32",
            "conv.forward Ci=0": "Ci=0; expected 1 to 65536",
            "conv.forward N=1e5": "expected a whole number",
            "conv.forward N=99999999999999999999": "expected a whole number",
            "conv.forward N=5 n=6": "N is set twice",
            "conv.forward align=3": "power of two",
            "conv.forward --config tile_x=64": "did you mean 'tile_",
            "conv.forward --config stages=9": "expected one of 2, 3, 4",
            "conv.forward --config tile_k=16": "must span 64 or 128 bytes",
            "conv.neighbors kernel=3x3": "or 3 joined by x",
            "conv.neighbors kernel=9": "729 taps",
            "conv.neighbors stride=0": "stride is '0'",
            "conv.neighbors M=5": "add it with `with=`",
        }.items():
            self.fails(2, message, "emit", *line.split())

    def test_spellings_of_one_problem(self):
        def problem(*words):
            return self.report("emit", *words)["problem"]

        plain = "conv.forward N=9 M=9 Ci=8 Co=8 V=27 dtype=f16 with=bias"
        self.assertEqual(problem(plain), plain)
        for dtype in "F16", "fp16", "Float16", "half":
            self.assertEqual(problem("Conv.Forward", "WITH=Bias", f"DType={dtype}", "ci=8", "n=9", "tf32=Yes"), plain)
        self.assertEqual(problem("conv.neighbors", "kernel=3x3x3"), problem("conv.neighbors"))
        quoted = problem("test.fused", 'fn=function(a) return a * #"\\\\" end')
        self.assertEqual(problem(quoted), quoted)


class Reports(Case):
    def test_ops(self):
        self.assertIn("conv.neighbors", [row["name"] for row in self.report("ops")["ops"]])
        report = self.report("ops", "conv.forward")
        self.assertEqual(
            " ".join(row["name"] for row in report["tensors"]), "input weight neighbor bias schedule output"
        )
        self.assertIn("split_k", self.kiln("ops", "conv.forward").stdout)

    def test_tune_bench_and_db_list(self):
        where = "--device", "sim", "--db", "own.db"
        tuned = self.report("tune", "test.segments", "T=100", *where)
        self.assertEqual((tuned["tried"], len(tuned["trials"]), tuned["stored_in"]), (3, 3, "own.db"))
        bench = self.report("bench", "test.segments", "T=128", "--mode", "frozen", "--repeat", 3, *where)
        self.assertEqual((bench["origin"], bench["config"]), ("database", tuned["config"]))
        self.fails(1, "T=256", "bench", "test.segments", "T=129", "--mode", "frozen", *where)
        self.kiln("bench", "test.segments", "T=129", "--mode", "nearest", *where)
        listed = self.report("db", "list", "--db", "own.db")
        self.assertEqual([(row["key"], row["config"]) for row in listed["winners"]], [(tuned["key"], tuned["config"])])
        self.assertEqual([row["count"] for row in listed["misses"]], [1])

    def test_bench_counts_the_useful_work_in_the_data(self):
        report = self.report("bench", "conv.forward", "N=50", "Ci=2", "Co=3", "V=1", "--device", "cpu")
        self.assertEqual(report["useful_flops"], 2 * 50 * 2 * 3)

    def test_tune_fails_if_nothing_is_right_or_nothing_is_stored(self):
        self.fails(1, "all 1 configs failed", "tune", "test.faulty", "--device", "sim", "--config", "fault=wrong")
        with sqlite3.connect(self.folder / "other.db") as other:
            other.execute("CREATE TABLE notes (text)")
        self.fails(1, "could not be stored", "tune", "test.segments", "--device", "sim", "--db", "other.db")

    def test_tune_stores_all_that_run_needs(self):
        self.kiln("tune", "conv.neighbors", "N=2", "D=3", "--config", "block=128,slack=2", "--device", "sim")
        words = self.run_words("conv.neighbors", {"coords": np.eye(2, 3, dtype="i4")})
        self.assertEqual(self.report(*words, "--mode", "frozen", KILN_CXX="/nowhere")["origin"], "database")

    def test_the_database_is_under_the_cache_folder(self):
        self.kiln("check", "test.tiles", "--device", "sim", KILN_DB="", XDG_CACHE_HOME=str(self.folder / "cache"))
        self.assertTrue((self.folder / "cache/kiln/kiln.db").is_file())


class Machine(Case):
    def test_what_is_missing_is_named_with_its_remedy(self):
        lacking = {"KILN_NVRTC": "/nowhere", "KILN_CXX": "/nowhere", "CUDA_VISIBLE_DEVICES": "-1"}
        self.fails(1, "set KILN_NVRTC", "compile", "conv.neighbors", **lacking)
        self.fails(1, "set KILN_CXX", "check", "conv.neighbors", "--device", "sim", "--db", "", **lacking)
        self.fails(1, "NVIDIA driver", "bench", "conv.neighbors", **lacking)
        report = self.report("doctor", **lacking)
        self.assertEqual(report["devices"], "none")
        self.assertEqual(
            [row["part"] for row in report["parts"] if not row["ok"]], ["driver", "nvrtc", "host compiler"]
        )

    def test_doctor_finds_nvrtc_and_copes_with_any_path(self):
        parts = {row["part"]: row for row in self.report("doctor", KILN_DB='/no/"\udcff.db')["parts"]}
        self.assertTrue(parts["nvrtc"]["ok"])
        self.assertIn('/no/"?.db', parts["database"]["detail"])


main()
