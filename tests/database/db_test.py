"""kiln db, on the mock driver."""

import itertools
import json
import shutil

from tests.support.harness import ROOT, TESTS, MockCase

BEST = "a=2,b=2,c=2,d=2"


class Show(MockCase):
    def test_it_explains_a_key_by_any_of_its_problems(self):
        self.kiln("tune", "test.valley", "hazards=true", "N=1000", "--timeout", 1)
        (winner,) = self.report("db", "show", "Test.Valley", "n=600", "hazards=yes")["winners"]
        self.assertEqual((winner["config"], winner["standing"], winner["tried"]), ("a=2,b=1,c=2,d=2", "current", 16))
        self.assertLess(winner["spread"] + winner["error"], 1e-3)
        times = [row["microseconds"] for row in winner["runners_up"]]
        self.assertEqual((len(times), times), (12, sorted(times)))
        self.assertEqual(len(winner["rejected"]), 3)
        self.assertRegex(
            self.kiln("db", "show", "test.valley", "hazards=true").stdout, r"c=2,d=1 +it was still running"
        )

    def test_a_key_with_no_winner_shows_its_misses_and_neighbours(self):
        self.kiln("tune", "test.valley", "N=1000")
        self.kiln("bench", "test.valley", "N=5", "--mode", "nearest")
        report = self.report("db", "show", "test.valley", "N=6", status=1)
        self.assertEqual(
            ([row["key"] for row in report["nearest"]], len(report["misses"])), (["test.valley N=1024"], 1)
        )
        (winner,) = self.report("db", "show", "test.valley N=1024", KILN_OP_PATH="")["winners"]
        self.assertEqual(winner["standing"], "unknown")


class Merge(MockCase):
    def test_the_better_winner_stays_in_whatever_order(self):
        self.kiln("tune", "test.valley", "N=1,2", "width=3", "--db", "stale.db")
        self.edit_op("10 + distance", "30 + distance")
        self.kiln("tune", "test.valley", "N=2,4", "width=3", "--db", "slow.db", "--config", "a=1")
        self.kiln("tune", "test.valley", "N=4", "width=3", "--db", "fast.db", "--config", "a=2")
        self.kiln("tune", "test.valley", "N=4", "width=3", "--db", "fast.db", MOCK_GPUS="Other")
        texts = set()
        for i, order in enumerate(itertools.permutations(["stale.db", "slow.db", "fast.db"])):
            self.kiln("db", "merge", *order, "--db", f"{i}.db")
            texts.add(self.kiln("db", "export", "--text", "--db", f"{i}.db").stdout)
        self.assertEqual(len(texts), 1)
        self.assertEqual([config[:3] for config in self.winners("0.db").values()], ["a=3", "a=1", "a=2", "a=3"])
        shown = [self.report("db", "show", "test.valley N=4 width=3", "--db", db) for db in ("0.db", "fast.db")]
        self.assertEqual(shown[0]["winners"], shown[1]["winners"])
        self.kiln("bench", "test.valley", "N=4", "width=3", "--db", "0.db", "--mode", "frozen", KILN_NVRTC="/nowhere")

    def test_a_longer_search_beats_a_time_from_a_smaller_size(self):
        self.kiln("tune", "test.valley", "N=513", "width=6", "--effort", "quick")
        self.sql("UPDATE winners SET microseconds = 1")
        self.kiln("tune", "test.valley", "N=1024", "width=6", "--db", "shard.db")
        self.kiln("db", "merge", "shard.db")
        self.assertEqual(self.winners(), self.winners("shard.db"))

    def test_a_brief_winner_answers_no_miss_in_whatever_order(self):
        self.kiln("bench", "test.valley", "--mode", "nearest", "--db", "miss.db")
        self.kiln("bench", "test.valley", "--mode", "tune", "--db", "brief.db")
        for files in ("miss.db", "brief.db"), ("brief.db", "miss.db"):
            self.kiln("db", "merge", *files, "--db", f"from-{files[0]}")
            self.assertEqual(len(self.report("db", "list", "--db", f"from-{files[0]}")["misses"]), 1)

    def test_merging_twice_changes_nothing(self):
        for size in 1, 2, 2:
            self.kiln("bench", "test.valley", f"N={size}", "--mode", "nearest", "--db", "service.db")
        self.kiln("tune", "test.valley", "N=1", "--db", "tuned.db")
        self.assertEqual(self.report("db", "merge", "tuned.db", "service.db")["added"], 1)
        before = self.report("db", "list")
        self.assertEqual([(row["key"], row["count"]) for row in before["misses"]], [("test.valley N=2", 2)])
        again = self.report("db", "merge", "service.db", "kiln.db", "tuned.db")
        self.assertEqual([again[name] for name in ("files", "added", "replaced", "binaries_added")], [2, 0, 0, 0])
        self.assertEqual(self.report("db", "list"), before)

    def test_one_bad_file_and_nothing_goes_in(self):
        self.kiln("tune", "test.valley", "--db", "good.db")
        self.sql("CREATE TABLE notes (text)", db="foreign.db")
        good = (self.folder / "good.db").read_bytes()
        self.write("cut.db", good[:-1])
        for name, message in ("gone.db", "No such file"), ("foreign.db", "not a Kiln"), ("cut.db", "cut off"):
            self.fails(2, message, "db", "merge", "good.db", name)
        self.fails(2, "not a Kiln", "db", "merge", "good.db", "--db", "foreign.db")
        self.fails(2, "needs a file", "db", "merge")

        self.kiln("tune", "test.valley", "N=5")
        self.write("damaged.db", good[:4096] + b"\xff" * (len(good) - 4096))
        self.fails(1, "malformed", "db", "merge", "good.db", "damaged.db")
        self.assertEqual(len(self.winners()), 1)

    def test_a_damaged_binary_is_left_out_or_mended(self):
        self.kiln("tune", "test.valley", "--db", "good.db")
        shutil.copy(self.folder / "good.db", self.folder / "bad.db")
        self.sql("UPDATE binaries SET bytes = 'x' WHERE key IN (SELECT binary FROM winners)", db="bad.db")
        self.assertIn("leaving it out", self.kiln("db", "merge", "bad.db").stderr)
        self.fails(1, "2 faults", "db", "verify", "--db", "bad.db")
        self.kiln("db", "merge", "good.db", "--db", "bad.db")
        self.kiln("db", "verify", "--db", "bad.db")


class Text(MockCase):
    def export(self, db="kiln.db"):
        return self.kiln("db", "export", "--text", "--db", db).stdout

    def test_it_is_sorted_diffs_by_the_line_and_comes_back_the_same(self):
        self.kiln("tune", "test.valley", "N=16,2,128", "--device", "cuda:all", MOCK_GPUS="B,A")
        text = self.export()
        found = [(group["device"], row["problem"]) for group in json.loads(text)["devices"] for row in group["winners"]]
        self.assertEqual(found, [(gpu, f"test.valley N={n}") for gpu in "AB" for n in (2, 16, 128)])
        self.kiln("db", "export", "winners.json")
        self.assertEqual((self.folder / "winners.json").read_text(), text)
        self.write("saved.json", "\ufeff" + text.replace("\n", "\r\n"))
        self.kiln("db", "import", "saved.json", "--db", "back.db")
        self.assertEqual(self.export("back.db"), text)

        self.kiln("tune", "test.valley", "N=8", MOCK_GPUS="A")
        self.assertEqual(len(set(text.splitlines()) ^ set(self.export().splitlines())), 1)

    def test_an_import_prevails_where_a_merge_would_not(self):
        self.kiln("tune", "test.valley", "--config", "a=1", "--db", "slow.db")
        self.kiln("tune", "test.valley")
        self.assertEqual(self.report("db", "merge", "-", stdin=self.export("slow.db"))["kept"], 1)
        self.assertEqual(self.report("db", "import", "-", stdin=self.export("slow.db"))["replaced"], 1)
        self.assertEqual(self.winners(), self.winners("slow.db"))

    def test_it_can_come_through_a_pipe_that_has_a_path(self):
        self.kiln("tune", "test.valley", "--db", "source.db")
        self.assertEqual(self.report("db", "import", "/dev/stdin", stdin=self.export("source.db"))["added"], 1)

    def test_a_dash_is_no_file_to_export_to(self):
        self.fails(2, "to print the winners, give --text", "db", "export", "-")

    def test_bad_text(self):
        self.kiln("tune", "test.valley", "N=1,2", "--db", "source.db")
        text = self.export("source.db")
        lines = text.splitlines(keepends=True)
        for bad, message in {
            "".join(lines[:3]): "cut off at line 4",
            text.replace('"config"', "config", 1): "line 3: string or '}' expected",
            text.replace('"kiln_winners": 1', '"kiln_winners": 2'): "has format 2",
            "": "cut off",
            "[1, 2]": "not a Kiln export",
            text.replace('"config"', '"confg"', 1): "winner 1 of Mock GPU: Object item not found: config",
            text.replace('"normal"', '"hard"'): "unknown effort 'hard'",
            text.replace('"space": 1', '"space": 99999999999'): "space is 99999999999",
            text.replace('"microseconds": ', '"microseconds": -'): "a time is negative",
            text.replace("arch=90", "arch=9"): "target of Mock GPU is malformed",
            "".join(lines[:3] + lines[2:]): "winner 2 of Mock GPU: 'test.valley N=1' comes twice",
        }.items():
            self.write("bad.json", bad)
            self.fails(2, message, "db", "import", "bad.json")
        with open(self.folder / "bad.json", "w") as huge:
            huge.truncate(1 << 40)
        self.fails(2, "limit of 128 MiB", "db", "import", "bad.json")

    def test_text_from_users_stays_text(self):
        note = "'); DROP TABLE winners; -- \"}]\\\n#error */ ??/\n${x} %s%n \x1b[2J é\\"
        gpu = "O'Brien's \"GPU\"; --"
        setting = f"note={note}"
        key = self.report("tune", "test.valley", setting, MOCK_GPUS=gpu)["key"]
        self.assertIn("DROP TABLE winners; --", key)
        self.kiln("db", "import", "-", "--db", "back.db", stdin=self.export())
        self.assertEqual(self.winners("back.db"), {(gpu, key): BEST})
        self.kiln("db", "verify", "test.valley", setting, "--db", "back.db")
        self.assertNotIn("\x1b", self.kiln("db", "list").stdout)
        source = self.kiln("emit", "test.valley", setting).stdout
        self.assertEqual([line[:3] for line in source.splitlines() if "#error" in line or "DROP" in line], ["// "])
        self.kiln("check", "test.valley", setting, "--device", "sim")

        self.kiln("tune", "test.valley", "note=\udcff")
        self.fails(2, "not UTF-8", "db", "export", "winners.json")


class Size(MockCase):
    def test_prune_drops_only_what_can_never_serve(self):
        self.kiln("tune", "test.valley", "width=1,3")
        self.kiln("tune", "test.segments")
        self.edit_op("<= p.width", "<= math.min(p.width, 2)")
        before = (self.folder / "kiln.db").read_bytes()
        planned = self.report("db", "prune", "--dry-run")
        self.assertEqual([row["key"] for row in planned["winners_dropped"]], ["test.valley N=1024 width=3"])
        self.assertEqual((self.folder / "kiln.db").read_bytes(), before)
        self.assertEqual(self.report("db", "prune"), {**planned, "dry_run": False})
        self.assertLess((self.folder / "kiln.db").stat().st_size, len(before))
        self.assertEqual(self.sql("SELECT count(*) FROM winners JOIN binaries ON binaries.key = binary"), [(2,)])
        self.assertEqual(self.sql("SELECT count(DISTINCT key), (SELECT count(*) FROM binaries) FROM trials"), [(2, 3)])
        self.kiln("db", "verify", "test.valley", "width=1")
        self.assertEqual(self.report("db", "prune", KILN_OP_PATH="")["winners_dropped"], [])

    def test_prune_drops_what_a_problem_left_under_its_old_key(self):
        self.kiln("bench", "test.valley", "N=50", "--mode", "nearest")
        self.kiln("tune", "test.valley", "N=100")
        for table in "winners", "misses":
            self.sql(f"UPDATE {table} SET key = key || ' rate=0.037'")
        self.kiln("tune", "--stale", "--misses")
        self.kiln("db", "export", "out.db", "--binaries")
        self.assertEqual(len(self.report("db", "prune")["winners_dropped"]), 1)
        listed = self.report("db", "list")
        self.assertEqual((len(listed["winners"]), listed["misses"]), (2, []))

    def test_prune_keeps_launch_records(self):
        self.kiln("tune", "conv.transpose_map", "N=100")
        self.kiln("db", "export", "out.db", "--binaries", KILN_OP_PATH="")
        self.assertEqual(self.report("db", "prune", "--dry-run", "--db", "out.db")["binaries_dropped"], 0)

    def test_prune_keeps_all_that_an_unknown_winner_might_need(self):
        self.kiln("tune", "test.valley")
        before = self.report("db", "list")
        self.assertIn("1 winners cannot be judged", self.kiln("db", "prune", KILN_OP_PATH="").stderr)
        self.sql("UPDATE winners SET space = space + 1")
        self.kiln("db", "prune")
        self.sql("UPDATE winners SET space = space - 1")
        self.assertEqual(self.report("db", "list"), before)

    def test_a_stale_winner_is_exported_with_the_binary_that_it_names(self):
        self.kiln("tune", "test.valley")
        self.edit_op("10 + distance", "30 + distance")
        self.kiln("db", "export", "out.db", "--binaries")
        named = self.sql("SELECT count(*) FROM winners JOIN binaries ON binaries.key = binary", db="out.db")
        self.assertEqual(named, [(1,)])

    def test_the_cap_on_binaries_spares_the_winners(self):
        ballast = 'plan:include("#define BALLAST " .. p.note:rep(200000))'
        self.edit_op('plan:buffer("scratch"', f'{ballast}\nplan:buffer("scratch"')
        for note, winners in ("a", 1), ("b", 2), ("c", 3), ("d", 4), ("e", 5), ("f", 5):
            self.kiln("tune", "test.valley", f"note={note}", KILN_DB_LIMIT="1")
            self.assertLessEqual(self.report("db", "list")["binary_bytes"], 1 << 20)
            kept = self.sql("SELECT winners.key FROM winners JOIN binaries ON binaries.key = binary ORDER BY 1")
            self.assertEqual((len(kept), kept[-1][0][-1]), (winners, note))
        self.kiln("tune", "test.valley", "--db", "none.db", KILN_DB_LIMIT="0")
        self.assertEqual(self.report("db", "list", "--db", "none.db")["binaries"], 0)


class Pretuned(MockCase):
    def test_each_card_has_a_winner_for_every_key_of_the_workload_and_no_other(self):
        folder = ROOT / "tunedb/pretuned"
        added = self.report("db", "import", *folder.glob("*.json"))["added"]
        self.assertGreater(added, 0)
        report = self.report("db", "verify", "--workload", folder / "workload.txt")
        self.assertEqual((report["checked"], report["retired"]), (added, 0))
        self.assertEqual(self.report("db", "export", "a.json", "--workload", folder / "workload.txt")["winners"], added)


class Releases(MockCase):
    """The files in tests/data are what releases wrote. They are never to be regenerated."""

    def test_each_opens_whole(self):
        for name, count in ("format-1.db", 1), ("format-2.db", 5), ("winners-1.json", 5):
            shutil.copy(TESTS / "data" / name, self.folder)
            self.assertEqual(self.report("db", "import", name, "--db", f"{name}.new")["added"], count)
            self.assertEqual((self.folder / name).read_bytes(), (TESTS / "data" / name).read_bytes())

        text = json.loads((self.folder / "winners-1.json").read_text())["devices"]
        for name in "format-2.db", "format-2.db.new", "winners-1.json.new":
            now = json.loads(self.kiln("db", "export", "--text", "--db", name).stdout)["devices"]
            for old, new in zip(text, now, strict=True):
                self.assertEqual((old["device"], old["target"]), (new["device"], new["target"]))
                for was, winner in zip(old["winners"], new["winners"], strict=True):
                    self.assertEqual({field: winner[field] for field in was}, was)
        for table in "trials", "binaries", "misses":
            counts = [self.sql(f"SELECT count(*) FROM {table}", db=db) for db in ("format-2.db", "format-2.db.new")]
            self.assertEqual(counts[0], counts[1])
            self.assertGreater(counts[0][0][0], 0)

    def test_a_format_1_winner_still_serves_and_can_be_renewed(self):
        shutil.copy(TESTS / "data/format-1.db", self.database)
        card = {"MOCK_GPUS": "NVIDIA H100 80GB HBM3"}
        self.fails(2, "does not describe its device", "db", "export", "out.db", "--binaries")
        report = self.report("bench", "conv.neighbors", "N=125565", "--mode", "frozen", "--repeat", 1, **card)
        self.assertEqual((report["origin"], report["config"]), ("database", "block=128,slack=16"))
        self.assertEqual(self.report("tune", "--stale", **card)["tuned"], 1)
