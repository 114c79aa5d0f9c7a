"""scripts/demo up to the point where it builds, and its download, against a hub on the loopback interface."""

import hashlib
import http.server
import json
import os
import subprocess
import tempfile
import threading
import unittest
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
INDEX = "model.safetensors.index.json"


class Hub(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.answer(send_body=False)

    def do_GET(self):
        self.answer(send_body=True)

    def answer(self, send_body):
        hub = self.server
        model, _, rest = self.path.partition("/resolve/")
        content = hub.files.get(rest.partition("/")[2].replace("%20", " ")) if model == "/org/name" else None
        if self.headers["Authorization"] != hub.authorization or content is None:
            self.send_error(404 if content is None else 401)
            return
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.send_header("X-Repo-Commit", hub.commit)
        self.send_header("X-Linked-ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.end_headers()
        if send_body:
            hub.starts.append(start)
            self.wfile.write(hub.mangle(content[start:]))


class DemoTest(unittest.TestCase):
    def setUp(self):
        self.hub = http.server.HTTPServer(("127.0.0.1", 0), Hub)
        self.hub.files = {"model.safetensors": b"0123456789"}
        self.hub.commit, self.hub.authorization, self.hub.starts, self.hub.mangle = "c1", None, [], bytes
        threading.Thread(target=self.hub.serve_forever, args=(0.01,)).start()
        self.addCleanup(self.hub.server_close)
        self.addCleanup(self.hub.shutdown)
        scratch = tempfile.TemporaryDirectory(prefix="meshcomm demo ")
        self.addCleanup(scratch.cleanup)
        self.scratch = Path(scratch.name)
        self.model = self.scratch / "cache" / "model"

    def run_script(self, *command, token=""):
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.hub.server_port}/",
            "HF_TOKEN": token,
            "XDG_CACHE_HOME": str(self.scratch / "cache"),
            "no_proxy": "127.0.0.1",
        }
        return subprocess.run(
            command, cwd=self.scratch, env=os.environ | settings, capture_output=True, text=True, timeout=100
        )

    def download(self, token=""):
        script = 'set -euo pipefail; source "$1/setup.sh"; source "$1/download.sh"; download_model org/name "$2"'
        return self.run_script("bash", "-c", script, "-", SCRIPTS, self.model, token=token)

    def assert_fails(self, result, message):
        self.assertEqual(result.returncode, 1)
        self.assertIn(message, result.stderr)
        self.assertFalse(self.model.exists())

    def assert_downloads(self, token=""):
        result = self.download(token)
        self.assertEqual(result.returncode, 0, result.stderr)
        for name, content in self.hub.files.items():
            self.assertEqual((self.model / name).read_bytes(), content)

    def break_off(self):
        self.hub.mangle = lambda content: content[:4]
        self.assert_fails(self.download(), "broke off")
        self.hub.mangle = bytes

    def test_a_broken_download_is_resumed_and_a_whole_one_reused(self):
        self.break_off()
        self.assert_downloads()
        self.assert_downloads()
        self.assertEqual(self.hub.starts, [0, 4])

    def test_a_model_that_changed_meanwhile_is_fetched_afresh(self):
        self.break_off()
        self.hub.files, self.hub.commit = {"model.safetensors": b"abcdefghij"}, "c2"
        self.assert_downloads()

    def test_a_damaged_file_is_not_kept(self):
        self.hub.mangle = lambda content: content[::-1]
        self.assert_fails(self.download(), "damaged")
        self.hub.mangle = bytes
        self.assert_downloads()

    def test_an_index_brings_its_files_and_the_token_is_sent(self):
        index = json.dumps({"weight_map": {"a": "part 1", "b": "sub/2", "c": "part 1"}}).encode()
        self.hub.files, self.hub.authorization = {INDEX: index, "part 1": b"one", "sub/2": b"two"}, "Bearer secret"
        self.assert_fails(self.download(), "HF_TOKEN")
        self.assert_downloads(token="secret")

    def test_an_index_cannot_lead_outside_its_directory(self):
        self.hub.files = {INDEX: json.dumps({"weight_map": {"a": "../escaped"}}).encode()}
        self.assert_fails(self.download(), "outside")

    def test_further_files_join_a_model_once_they_are_whole(self):
        self.assert_downloads()
        self.hub.files["config.json"] = b"0123456789"
        script = 'set -euo pipefail; source "$1/setup.sh"; source "$1/download.sh"; download_beside org/name "${@:2}"'
        command = ("bash", "-c", script, "-", SCRIPTS, self.model, "model.safetensors", "config.json")
        self.hub.mangle = lambda content: content[:4]
        self.assertIn("broke off", self.run_script(*command).stderr)
        self.assertFalse((self.model / "config.json").exists())
        self.hub.mangle = bytes
        self.assertEqual(self.run_script(*command).returncode, 0)
        self.assertEqual((self.model / "config.json").read_bytes(), b"0123456789")
        self.assertEqual(self.hub.starts, [0, 0, 4])

    def test_a_mistake_in_the_arguments_is_named(self):
        (self.scratch / "models").mkdir()
        for arguments, message in [
            (["--mesh"], "needs a value"),
            (["--mesh", "pp=2,pp=2"], "not a mesh"),
            (["--mesh=dp=2"], "not a mesh"),
            (["--mesh", "tp=0"], "not a mesh"),
            (["--mesh", "PP = 100, tp=100"], "10000 ranks"),
            (["--fast"], "no option --fast"),
            (["a", "b"], "one model"),
            (["gpt2.safetensors"], 'no file or directory "gpt2.safetensors"'),
            (["models/gpt3"], 'no file or directory "models/gpt3"'),
            (["./gpt2"], "no file or directory"),
            (["org/nmae"], '"org/nmae" is not a file or directory, and the hub'),
        ]:
            with self.subTest(arguments):
                self.assert_fails(self.run_script(SCRIPTS / "demo", *arguments), message)


if __name__ == "__main__":
    unittest.main()
