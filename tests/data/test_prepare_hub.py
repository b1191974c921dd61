"""A hub data set, served to the real `datasets` and `huggingface_hub` by a stand-in on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import zstandard

from tests.data.helpers import jsonl, read_texts, some_texts

TEXTS = some_texts(30)
COMMIT = "a" * 40
FILES = {
    "train-00.jsonl.zst": zstandard.compress(jsonl(TEXTS[:10])),
    "train-01.jsonl.zst": zstandard.compress(jsonl(TEXTS[10:20])),
    "test.jsonl.zst": zstandard.compress(jsonl(TEXTS[20:])),
    "README.md": b"A data set.",
}
# The two settings keep `datasets` from calling services other than the hub itself.
COMMAND = """
import sys, datasets.config
from tests.data.helpers import prepare
datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
prepare(*sys.argv[1:])
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name = path.rpartition("/")[2]
        status, body = 200, b""
        if "/resolve/" in path and name in FILES:
            first, last = self.headers.get("Range", "bytes=0-999999")[6:].split("-")
            body = FILES[name][int(first) : int(last) + 1]
        elif path.endswith((f"/tree/{COMMIT}", "/tree/main")):
            listing = [
                {"type": "file", "path": name, "size": len(content), "oid": name}
                for name, content in FILES.items()
            ]
            body = json.dumps(listing).encode()
        elif path.startswith("/api/datasets/owner/corpus") and "/tree/" not in path:
            body = json.dumps({"id": "owner/corpus", "sha": COMMIT}).encode()
        else:
            status = 404
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.mark.slow
def test_the_training_split_of_a_hub_data_set_is_streamed(tmp_path, pytestconfig):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", COMMAND, tmp_path / "out", "owner/corpus"]
        result = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath)
        server.shutdown()
    assert result.returncode == 0
    assert read_texts(tmp_path / "out") == TEXTS[:20]
