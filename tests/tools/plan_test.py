"""`meshcomm plan`, whose path is in MESHCOMM."""

import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

DOCS = Path(__file__).resolve().parents[2] / "docs"


def plan(shape, mesh, before, after, *more):
    command = [os.environ["MESHCOMM"], "plan", "--shape", shape, "--mesh", mesh, "--from", before, "--to", after]
    return subprocess.run([*command, *more], capture_output=True, text=True, timeout=100)


class PlanTest(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.svg = Path(scratch.name) / "plan.svg"

    def assert_shows(self, result, *parts):
        self.assertEqual(result.returncode, 0, result.stderr)
        squeezed = re.sub(" +", " ", result.stdout)
        for part in parts:
            self.assertIn(part, squeezed)

    def test_the_manual_shows_what_the_command_gives(self):
        result = plan("4096,4096", "dp=2,tp=4", "S(0),S(1)", "R,S(0)", "--dtype", "bf16", "--svg", self.svg)
        # Each rank needs 8 MiB and four of them hold 2 MiB of that; of the whole 32 MiB each holds 4.
        self.assert_shows(result, "| 4 | 5 | 6 | 7 |", "| 1,5 |", "all 8 56 MiB 56 MiB 224 MiB")
        self.assertIn(result.stdout, (DOCS / "plan.md").read_text())
        self.assertEqual(self.svg.read_text(), (DOCS / "plan.svg").read_text())

    def test_another_mesh_may_have_other_ranks(self):
        arguments = ["4,12", "fsdp=4", "S(0)", "S(1,segments=[4,4,4])", "--to-mesh", "tp=2"]
        self.assert_shows(plan(*arguments), "| 0 | 1 | 0 | 1 | 0 | 1 |", "all 4 144 B 144 B 288 B")
        result = plan(*arguments, "--to-first-rank", "4")
        self.assert_shows(result, "| 4 | 5 | 4 | 5 | 4 | 5 |", "Steps of rank 4", "all 6 192 B 192 B 384 B")

    def test_collectives_and_partials_are_named(self):
        self.assert_shows(plan("8", "tp=4", "S(0)", "R"), "all_gather over tp", "| 0-3 |")
        self.assert_shows(plan("[]", "tp=2", "P(sum)", "R"), "all_reduce", "one element", "terms of a reduction")

    def test_a_shape_is_read_however_it_is_typed(self):
        for shape in ["10,3", " 010 , 3 ", "10x3", "[10, 3]", "(10,3,)"]:
            self.assert_shows(plan(shape, "tp=2", "S(0)", "R"), "float32[10,3], 120 B")

    def test_what_cannot_be_drawn_is_listed(self):
        self.assert_shows(plan("2,2,2", "a=2,b=2,c=2", "S(0),S(1),S(2)", "R,R,R"), "rank 5 holds [1:2,0:1,1:2]")
        self.assert_shows(plan("0,2", "tp=2", "S(0)", "R"), "rank 1 holds nothing")
        result = plan("64", "dp=8,tp=8", "S(0),S(0)", "R,S(0)", "--rank", "40")
        self.assert_shows(result, "rank 40 holds [40:41]", "| 1,9,..,57 |", "17 of 64 ranks")
        result = plan("16384,2", "dp=128,tp=128", "S(0),S(0)", "S(0),R", "--rank", "9000")
        self.assert_shows(result, "rank 9000 holds [9000:9001,0:2]", "9000 1016 B 1016 B", "totals stop at 1024")

    def test_a_name_stays_text_in_the_picture(self):
        self.assert_shows(plan("4", "<b>&amp;=2", "S(0)", "R", "--svg", self.svg))
        self.assertIn("Before: S(0) on <b>&amp;=2", list(ElementTree.parse(self.svg).getroot().itertext()))

    def test_a_mistake_names_its_flag(self):
        for arguments, message in [
            (["4,,4", "tp=2", "R", "R"], "--shape"),
            (["-4", "tp=2", "R", "R"], "--shape"),
            (["9999999,9999999", "tp=2", "R", "R"], "8 TiB"),
            (["4", "tp=2", "R", "R", "--dtype", "f33"], "--dtype"),
            (["4", "tp", "R", "R"], "--mesh"),
            (["4", "tp=300000", "R", "R"], "limit of 262144 ranks"),
            (["4", "tp=2", "R,R", "R"], "--from"),
            (["4", "tp=2", "R", "S(1)"], "--to"),
            (["4", "tp=2", "R", "R", "--to-mesh", "tp=0"], "--to-mesh"),
            (["4", "tp=2", "R", "R", "--rank", "2"], "--rank: 2 is in neither mesh"),
            (["4", "tp=2", "R", "R", "--svg", self.svg / "below"], "could not write"),
            (["64", "tp=64", "S(0)", "R", "--svg", self.svg], "at most 32 blocks"),
        ]:
            with self.subTest(arguments):
                result = plan(*arguments)
                self.assertIn(result.returncode, (1, 2))
                self.assertIn(message, result.stderr)
                self.assertFalse(self.svg.exists())


if __name__ == "__main__":
    unittest.main()
