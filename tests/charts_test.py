"""What bench/all.py makes of the benchmarks' results."""

import json
import os
import sys
from unittest import mock
from xml.etree import ElementTree

from harness import ROOT, Case, main

sys.path.append(str(ROOT / "bench"))

import all as everything
import results


class Charts(Case):
    def bars(self, name):
        root = ElementTree.parse(self.folder / name).getroot()
        widths = [float(box.get("width")) for box in root.findall("{*}rect")[1:]]
        return [round(width / max(widths), 2) for width in widths], " ".join(root.itertext())

    def test_wins_and_losses_are_drawn_to_scale(self):
        with mock.patch.dict(os.environ, {results.VARIABLE: str(self.folder / "lines")}):
            results.record("first", "a < b", 10, {"slow": 100, "quick": 80}, 5)
            results.record("first", "lost", 20, {"slow": 10}, 5)
            results.record("second", "tied", 4, {"peer": 4}, 8)
            results.record("second", "alone", 8, {}, 8)
        found = results.read(self.folder / "lines")
        everything.write(self.folder, "a card", found, ["third"])

        self.assertEqual(json.loads((self.folder / "results.json").read_text())["results"], found)
        self.assertEqual(self.bars("first.svg")[0], [1, 0.1, 0.13, 0.5, 1])
        self.assertEqual(self.bars("second.svg")[0], [1, 1, 0.5])
        widths, words = self.bars("headline.svg")
        self.assertEqual(widths, [1, 0.5])
        self.assertIn("2.00×, and 0.50× at worst", words)


main()
