"""`meshcomm checkpoint`, whose path is in MESHCOMM. What it writes is read here by code of the test's own."""

import json
import os
import re
import resource
import shutil
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

SAMPLE = Path(__file__).resolve().parents[1] / "checkpoint" / "version_1" / "step-7"


def checkpoint(*words, cwd=None):
    command = [os.environ["MESHCOMM"], "checkpoint", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=cwd)


def read_tensors(path):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    assert header.pop("__metadata__")["format"] == "pt"
    return {
        name: (entry["dtype"], entry["shape"], content[end:][slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


def write_sparse(path, name, shape, size):
    header = json.dumps({name: {"dtype": "U8", "shape": shape, "data_offsets": [0, size]}}).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.seek(size - 1, os.SEEK_CUR)
        file.write(b"!")
    return path


class CheckpointTest(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.scratch = Path(scratch.name)

    def assert_says(self, result, code, *parts):
        self.assertEqual(result.returncode, code, result.stderr)
        for part in parts:
            self.assertIn(part, re.sub(" +", " ", result.stderr if code else result.stdout))

    def test_show_lists_metadata_tensors_and_ties(self):
        parts = ["8 tensors in 4 files", 'step: "7"', "qkv int64[8,3] 192 B in 4 pieces", "tied to embedding", r"\xff"]
        self.assert_says(checkpoint("show", SAMPLE), 0, *parts)
        odd = write_sparse(self.scratch / "odd.safetensors", "a\n\x1b[2J", [1], 1)
        self.assert_says(checkpoint("show", odd), 0, "no manifest", r'"a\n\x1b[2J"')

    def test_verify_names_every_damaged_file(self):
        result = checkpoint("verify", SAMPLE)
        self.assert_says(result, 0, "Every byte matches")
        self.assertIn("100%", result.stderr)
        copy = shutil.copytree(SAMPLE, self.scratch / "copy")
        first, *_, last = sorted(copy.glob("*.safetensors"))
        first.write_bytes(first.read_bytes()[:-1] + b"?")
        last.unlink()
        self.assert_says(checkpoint("verify", copy), 1, first.name, "checksum", last.name, "missing", "2 of 4 files")
        self.assert_says(checkpoint("merge", copy, self.scratch / "out"), 1, str(copy))
        self.assertEqual(list(self.scratch.iterdir()), [copy])

    def test_merge_does_not_take_its_input_for_what_a_crash_left(self):
        crashed = shutil.copytree(SAMPLE, self.scratch / "model.partial")
        (crashed / "0123456789abcdef.lock").touch()
        self.assert_says(checkpoint("merge", crashed, self.scratch / "model"), 1, "where the input is")
        links = self.scratch / "links"
        links.mkdir()
        for file in crashed.iterdir():
            (links / file.name).symlink_to(file)
        self.assert_says(checkpoint("merge", links, self.scratch / "model"), 1, "where the input is")
        self.assert_says(checkpoint("merge", "manifest.meshcomm.jsonl", "../model", cwd=crashed), 1, "where the input")
        self.assert_says(checkpoint("verify", crashed), 0, "Every byte matches")

    def test_merge_writes_whole_tensors(self):
        self.assert_says(checkpoint("merge", SAMPLE, self.scratch / "one"), 0, "8 tensors in 1 file")
        self.assertEqual(os.listdir(self.scratch / "one"), ["model.safetensors"])
        whole = read_tensors(self.scratch / "one" / "model.safetensors")
        self.assertEqual(whole["qkv"], ("I64", [8, 3], struct.pack("<24q", *range(24))))
        self.assertEqual(whole["head"], ("I64", [5, 2], struct.pack("<10q", *range(100, 110))))
        self.assertEqual(whole["phase"], ("F64", [1, 2], struct.pack("<2d", 1, -1)))
        self.assertEqual(whole["empty"], ("F32", [0, 4], b""))
        self.assert_says(checkpoint("verify", self.scratch / "one"), 0, "no checksums")
        self.assert_says(checkpoint("merge", SAMPLE, self.scratch / "one"), 1, "not an empty directory")

        self.assert_says(checkpoint("merge", SAMPLE, self.scratch / "many", "--max-shard-size", "100B"), 0)
        index = json.loads((self.scratch / "many" / "model.safetensors.index.json").read_text())
        self.assertEqual(index["metadata"]["total_size"], sum(len(data) for _, _, data in whole.values()))
        self.assertEqual({n: read_tensors(self.scratch / "many" / f)[n] for n, f in index["weight_map"].items()}, whole)

        self.assert_says(checkpoint("merge", SAMPLE, self.scratch / "some", "--prefix", "em"), 0)
        self.assertEqual(read_tensors(self.scratch / "some" / "model.safetensors").keys(), {"bedding", "pty"})
        self.assert_says(checkpoint("merge", SAMPLE, self.scratch / "none", "--prefix", "model."), 1, '"model."')

    def test_merge_needs_far_less_memory_than_a_tensor(self):
        size = 300 << 20
        large = write_sparse(self.scratch / "large.safetensors", "w", [2, size // 2], size)
        self.assert_says(checkpoint("merge", large, self.scratch / "out"), 0, "300 MiB")
        self.assertLess(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, 200 << 10)
        with (self.scratch / "out" / "model.safetensors").open("rb") as file:
            file.seek(-2, os.SEEK_END)
            self.assertEqual(file.read(), b"\0!")

    def test_mistakes_are_named(self):
        self.assert_says(checkpoint(), 2, "subcommand")
        self.assert_says(checkpoint("merge", SAMPLE), 2, "output")
        self.assert_says(checkpoint("merge", SAMPLE, self.scratch, "--max-shard-size", "big"), 2, "--max-shard-size")
        self.assert_says(checkpoint("show", self.scratch / "absent"), 1, "absent", "No such file")


if __name__ == "__main__":
    unittest.main()
