"""kiln tune, on the mock driver: efforts, workloads, resuming, misses, shards and several GPUs."""

import os
import pty
import shutil
import sqlite3
import subprocess
import threading
from contextlib import closing

import numpy as np

from tests.support.harness import KILN, MockCase

BEST = "a=2,b=2,c=2,d=2"


def keys(report, outcome=None):
    return [row["key"] for row in report["problems"] if outcome in (None, row["outcome"])]


def valley(*sizes):
    return [f"test.valley N={n}" for n in sizes]


class Search(MockCase):
    def test_efforts(self):
        found = {
            effort: self.report("tune", "test.valley", "width=6", "--effort", effort, "--db", "")
            for effort in ("quick", "Normal", "exhaustive")
        }
        self.assertEqual((found["exhaustive"]["tried"], found["exhaustive"]["config"]), (6**4, "a=5,b=2,c=6,d=3"))
        self.assertEqual(found["Normal"]["config"], found["exhaustive"]["config"])
        self.assertLess(found["Normal"]["tried"], 6**4 / 5)
        self.assertEqual(found["quick"]["tried"], 24)
        self.assertGreater(found["quick"]["microseconds"], found["Normal"]["microseconds"])
        for field, value in ("microseconds", 10), ("default_microseconds", 56), ("roofline_share", 0.8):
            self.assertAlmostEqual(found["Normal"][field], value, places=3)

    def test_a_spoiled_context_a_hang_and_a_fault_in_the_finals(self):
        report = self.report("tune", "test.valley", "hazards=true", "--timeout", 1)
        rejected = {row["config"]: row["rejection"] for row in report["trials"] if row["rejection"]}
        self.assertEqual(set(rejected), {"a=1,b=1,c=1,d=1", "a=1,b=1,c=2,d=1", BEST})
        self.assertRegex(rejected[BEST], "^(twice|cuEventRecord): an illegal memory access")
        self.assertEqual((report["tried"], report["config"]), (16, "a=2,b=1,c=2,d=2"))
        self.assertIsNone(report["default_microseconds"])

    def test_a_search_that_is_cut_short_still_hears_the_stored_winner(self):
        best = self.report("tune", "test.valley", "width=6")["config"]
        hasty = self.report("tune", "test.valley", "width=6", "--budget", 0.001)
        self.assertEqual((hasty["config"], hasty["effort"], hasty["tried"]), (best, "normal", 2))

    def test_a_crash_of_the_compiler_is_laid_on_the_right_config(self):
        self.edit_op('{ ["1111"]', '{ ["2221"] = "mock_abort" } or { ["1111"]')
        report = self.report("tune", "test.valley", "hazards=true", MOCK_COMPILE_SECONDS="0.01")
        self.assertEqual([row["config"] for row in report["trials"] if row["rejection"]], ["a=2,b=2,c=2,d=1"])
        self.assertEqual((report["tried"], report["config"]), (16, BEST))

    def test_when_the_best_ranked_all_fail_another_strategy_is_tried(self):
        self.edit_op("HAZARDS[c.a .. c.b .. c.c .. c.d]", 'c.a < 6 and "mock_error"')
        report = self.report("bench", "test.valley", "width=6", "hazards=true")
        self.assertEqual(report["config"], "a=6,b=2,c=6,d=3")

    def test_a_slower_strategy_with_knobs_of_its_own_is_not_tried_whole(self):
        """The first strategy has b, and so 6 configs. The second has c and d, and 36."""
        self.edit_op("5, 6 } }", "5, 6 }, when = function(c) return i == 1 or (i == 2) == (c.a == 1) end }")
        self.edit_op("math.max(c.a, c.b, c.c, c.d) <= p.width", "c.a <= 2")
        self.edit_op("(c[name] - point[i]) ^ 2", "((rawget(c, name) or 1) - point[i]) ^ 2 + 100 * (c.a - 1)")
        report = self.report("tune", "test.valley")
        self.assertEqual((report["tried"], report["config"]), (24, "a=1,b=2"))

    def test_another_bucket_compiles_nothing(self):
        self.kiln("tune", "test.valley")
        self.assertEqual(self.report("tune", "test.valley", "N=9", KILN_NVRTC="/nowhere")["tried"], 16)

    def test_it_waits_out_a_lock_that_an_op_would_not(self):
        self.kiln("tune", "test.valley", "N=1")
        with closing(sqlite3.connect(self.database, check_same_thread=False)) as other:
            other.execute("BEGIN IMMEDIATE")
            threading.Timer(6, other.commit).start()
            self.assertEqual(self.report("tune", "test.valley", "N=1,2")["tuned"], 1)

    def test_it_tunes_on_tensors_from_files(self):
        np.save(self.folder / "x.npy", np.ones(300, "f4"))
        self.assertEqual(self.report("tune", "test.valley", "--in", "x=x.npy")["key"], "test.valley N=512")
        self.fails(2, "one problem on one device", "tune", "test.valley", "--in", "x=x.npy", "--shard", "0/2")


class Workloads(MockCase):
    def listed(self, text):
        self.write("w.txt", text)
        return keys(self.report("tune", "--workload", "w.txt", "--db", "", "--budget", 1e-9))

    def test_lists_and_ranges(self):
        self.assertEqual(self.listed("test.valley N=1000..5000,3"), valley(1024, 2048, 4096, 8192, 4))
        self.assertEqual(self.listed("test.valley N=0..2\ntest.valley N=2,100,128"), valley(1, 2, 128))
        self.assertEqual(
            self.listed("conv.forward N=8 Ci=8,16 dtype=half,bf16 with=bias,schedule config=stages=2,split_k=1"),
            [
                f"conv.forward N=8 M=8 Ci={c} Co={c} V=27 dtype={dtype} with=bias,schedule"
                for c in (8, 16)
                for dtype in ("f16", "bf16")
            ],
        )
        self.assertEqual(self.listed("conv.neighbors N=8 kernel=3,3,1"), self.listed("conv.neighbors N=8 kernel=3x3x1"))
        self.assertEqual(self.listed('test.valley note="a, \\" # b" # c"'), ['test.valley N=1024 note="a, \\" # b"'])

    def test_an_untidy_file_reads_like_a_clean_one(self):
        clean = "test.valley N=100..300 width=1\nconv.forward N=9 Ci=8 dtype=f16\n"
        for untidy in (
            "\ufeff" + clean.replace("\n", "\r\n"),
            clean.replace("\n", "\r"),
            "\n \t\n# sizes\n" + clean.replace(" ", "\t ").replace("\n", "  # note\n\n\t").rstrip(),
            clean.upper(),
            clean.lower(),
            clean.replace("\n", "\n\ufeff"),
        ):
            self.assertEqual(self.listed(untidy), self.listed(clean))
        piped = self.report("tune", "--workload", "-", "--budget", 1e-9, stdin=clean)
        self.assertEqual(keys(piped), self.listed(clean))

    def test_a_bad_line_is_named_before_anything_is_tuned(self):
        for line, message in {
            "test.vally": "line 3: unknown op 'test.vally'; did you mean",
            "test.valley N=5,x": "line 3: test.valley: N is 'x'",
            "test.valley N=5,": "line 3: test.valley: N is ''",
            "test.valley N=100,000": "write numbers without one",
            "test.valley N=9..3": "line 3: test.valley: N has the range '9..3'",
            "test.valley N=1..99999999999999999999": "line 3: test.valley: N has the range",
            "test.valley N=1..9 N": "line 3: test.valley: expected name=value",
            "test.valley N=0": "line 3: test.valley N=0 has a dimension of 0",
            "conv.forward Ci=8..64": "line 3: conv.forward: Ci is not a dynamic dimension",
            "conv.forward config=stages=9": "line 3: conv.forward: stages is '9'",
            'test.valley note="open': "line 3: the quoted value of note does not end",
            "test.valley" + " N=1,2,3,4,5,6,7,8,9,10" * 50: "line 3: test.valley: 1e+50 more problems",
            "test.valley note=" + "x" * 70000: "line 3: a problem may have 65536 bytes",
        }.items():
            self.write("w.txt", f"test.valley\r\n\r\n{line}\r\n")
            self.fails(2, message, "tune", "--workload", "w.txt")

    def test_a_bad_file(self):
        for content, message in {
            b"# nothing\n": "holds no problem",
            "test.valley".encode("utf-16"): "save it as UTF-8",
            b"\n" * (17 << 20): "limit of 16 MiB",
            b"test.valley N=1..1000000000 width=1,2,3,4,5,6\n" * 600: "line 538: test.valley: 186 more problems",
        }.items():
            self.write("w.txt", content)
            self.fails(2, message, "tune", "--workload", "w.txt")

    def test_bad_usage(self):
        for line, message in {
            "": "needs an op, --workload, --misses or --stale",
            "--workload gone.txt": "No such file",
            "--workload ops": "Is a directory",
            "test.valley --workload w.txt": "not both",
            "--misses --config a=1": "--config needs an op",
            "--misses --db gone.db": "No such file",
            "test.valley --effort hard": "unknown effort 'hard'",
            "test.valley --shard 5/4": "expected I/N",
            "test.valley --shard 1": "expected I/N",
            "test.valley --device cuda,cuda:0": "given twice",
            "test.valley N=1,2 --device cpu": "nothing to tune",
            "test.valley --device gpu": "unknown device 'gpu'",
        }.items():
            self.fails(2, message, "tune", *line.split())
        self.fails(2, "No such file", "tune", "--misses", KILN_DB="typo.db")
        self.fails(1, "there is no cuda:3", "tune", "test.valley", "--device", "cuda:0,cuda:3")
        self.fails(2, "KILN_DB_LIMIT is '1G'", "tune", "test.valley", KILN_DB_LIMIT="1G")


class Resuming(MockCase):
    def test_what_is_done_is_kept(self):
        first = self.report("tune", "test.valley", "N=1,2")
        again = self.report("tune", "test.valley", "N=1..4", "--effort", "quick")
        self.assertEqual((keys(again, "kept"), keys(again, "tuned")), (valley(1, 2), valley(4)))
        self.assertEqual(again["problems"][:2], [{**row, "outcome": "kept"} for row in first["problems"]])
        self.assertEqual(keys(self.report("tune", "test.valley", "N=1..4"), "tuned"), valley(4))
        self.assertEqual(self.report("tune", "test.valley", "N=1..4", "--force")["tuned"], 3)
        for tuned in 2, 0:
            self.assertEqual(self.report("tune", "test.valley", "N=1,2", "--config", "a=1")["tuned"], tuned)
        self.assertEqual(keys(self.report("tune", "test.valley", "N=1..4"), "tuned"), valley(1, 2))

    def test_pins_that_rule_out_a_faster_winner_say_so(self):
        self.kiln("tune", "test.valley")
        self.assertNotIn("warning", self.kiln("tune", "test.valley", "--config", "a=2").stderr)
        self.assertIn("takes the place of a=2,b=2,c=2,d=2", self.kiln("tune", "test.valley", "--config", "a=1").stderr)

    def test_other_keys_of_its_scale_do_not_hide_the_incumbent(self):
        self.kiln("tune", "test.valley", "width=4", "N=16..256", "--effort=quick")
        self.kiln("tune", "test.valley", "width=4", "N=512", "--effort=exhaustive")
        self.sql("UPDATE winners SET scale = 9, config = iif(effort = 3, config, 'a=1,b=1,c=1,d=1')")
        self.sql("DELETE FROM trials")
        before = self.winners()
        self.kiln("tune", "test.valley", "width=4", "N=512", "--effort=quick")
        self.assertEqual(self.winners(), before)

    def test_a_winner_whose_scale_was_rounded_is_still_the_incumbent(self):
        self.kiln("tune", "test.valley", "--effort", "exhaustive")
        self.sql("UPDATE winners SET scale = scale + 1e-7")
        self.assertEqual(self.report("tune", "test.valley", "--effort", "quick")["effort"], "exhaustive")

    def test_a_budget_goes_to_keys_with_no_winner_first(self):
        words = "tune", "test.valley", "N=1..4", "width=6"
        for done in 1, 2, 3:
            report = self.report(*words, "--budget", 0.5, MOCK_COMPILE_SECONDS="0.5", KILN_DB_LIMIT="0")
            self.assertEqual((len(keys(report, "cut short")), report["left"], len(self.winners())), (1, 3, done))
        self.assertEqual({row["effort"] for row in report["problems"]}, {"brief"})
        for source in words[1:], ["--misses"], ["--stale"]:
            shutil.copy(self.database, self.folder / "copy.db")
            for tuned in 3, 0:
                self.assertEqual(self.report("tune", *source, "--db", "copy.db")["tuned"], tuned)

    def test_one_failure_stops_no_other_but_a_store_that_fails_stops_all(self):
        self.write("w.txt", "test.valley hazards=true width=1\ntest.valley")
        report = self.report("tune", "--workload", "w.txt", status=1)
        self.assertEqual([row["outcome"] for row in report["problems"]], ["failed", "tuned"])
        self.assertIn("all 1 configs failed", report["failures"][0]["reason"])
        report = self.report("tune", "test.valley", "N=1..4", "--db", "w.txt/below.db", status=1)
        self.assertEqual((report["failed"], report["left"]), (1, 2))

    def test_misses(self):
        for size, gpu in (100, "A"), (300, "A"), (300, "A"), (900, "B"):
            self.kiln("bench", "test.valley", f"N={size}", "--mode", "nearest", "--deterministic", MOCK_GPUS=gpu)
        self.sql("INSERT INTO misses VALUES ('gone.op', 'A', 'gone.op', 1)")
        said = self.kiln("tune", "--misses", MOCK_GPUS="A").stderr
        self.assertIn("1 of the misses are another device's", said)
        self.assertIn("passing over gone.op", said)
        self.assertEqual(
            self.sql("SELECT problem FROM winners ORDER BY scale"),
            [(f"test.valley N={n} deterministic=true",) for n in (100, 300)],
        )
        self.assertEqual(self.sql("SELECT device FROM misses WHERE key LIKE 'test%'"), [("B",)])

    def test_stale(self):
        self.kiln("tune", "test.valley", "N=100,300", "--effort", "exhaustive")
        self.kiln("tune", "test.segments")
        self.assertEqual(keys(self.report("tune", "--stale")), [])
        self.edit_op("FLOOR, GUESS = { 5,", "FLOOR, GUESS = { 1,")
        self.assertEqual(self.report("bench", "test.valley", "N=100", "--mode", "frozen")["config"], BEST)
        self.assertEqual(self.report("tune", "test.valley", "N=100,300")["kept"], 2)
        self.assertEqual(keys(self.report("tune", "test.valley", "N=100", "--stale"), "tuned"), valley(128))
        (row,) = self.report("tune", "--stale")["problems"]
        self.assertEqual((row["key"], row["config"], row["effort"]), (*valley(512), "a=1,b=2,c=2,d=2", "exhaustive"))

        self.edit_op("version = 1", "version = 2")
        for tuned in 2, 0:
            self.assertEqual(self.report("tune", "--stale")["tuned"], tuned)


class Sharing(MockCase):
    def test_shards_counted_from_0_or_1_part_the_work_evenly(self):
        for first in 0, 1:
            words = "tune", "test.valley", "N=1..64", "--db", "", "--budget", 1e-9
            parts = [keys(self.report(*words, "--shard", f"{first + i}/3")) for i in range(3)]
            self.assertEqual(sorted(map(len, parts)), [2, 2, 3])
            self.assertCountEqual([key for part in parts for key in part], valley(1, 2, 4, 8, 16, 32, 64))

    def test_shards_of_the_misses_in_one_database(self):
        for size in 1, 2, 4, 8, 16, 32:
            self.kiln("bench", "test.valley", f"N={size}", "--mode", "nearest")
        self.assertEqual(sum(self.report("tune", "--misses", "--shard", f"{i}/3")["tuned"] for i in range(3)), 6)

    def test_gpus_of_one_model_share_the_keys_and_each_model_gets_all(self):
        log = self.folder / "opened"
        report = self.report("tune", "test.valley", "N=1..8", "--device", "cuda:all", MOCK_GPUS="A,B,A", MOCK_LOG=log)
        self.assertEqual(report["tuned"], 8)
        self.assertEqual(self.winners(), {(gpu, key): BEST for gpu in "AB" for key in valley(1, 2, 4, 8)})
        self.assertEqual(set(log.read_text().split()), {"0", "1", "2"})

    def test_a_gpu_that_cannot_be_used_leaves_its_keys_to_the_others(self):
        words = "tune", "test.valley", "N=1..32", "--device", "cuda:all"
        said = self.kiln(*words, MOCK_GPUS="A,A", MOCK_FULL="0").stderr
        self.assertEqual((said.count("cuda:0 is leaving work"), len(self.winners())), (1, 6))
        self.assertEqual(self.report(*words, status=1, MOCK_GPUS="B,A", MOCK_FULL="0")["failed"], 6)

    def test_a_terminal_gets_a_bar_and_an_estimate(self):
        ours, theirs = pty.openpty()
        words = [KILN, "tune", "test.valley", "N=1,2", "width=1"]
        table = subprocess.check_output(words, stderr=theirs, env=self.environment(), cwd=self.folder, text=True)
        os.write(theirs, b"the end")
        shown = b""
        while not shown.endswith(b"the end"):
            shown += os.read(ours, 4096)
        os.close(ours)
        os.close(theirs)
        self.assertRegex(shown.decode(), r"\[#{10}\.{10}\] 1/2, 0:00:\d\d left")
        self.assertRegex(table, r"outcome +default_microseconds +microseconds +roofline_share")
