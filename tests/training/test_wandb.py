"""wandb in trouble. Its server is a closed port, or a mock on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.training.runs import CPU_ENV, column, free_port, saved_steps, train

pytest.importorskip("wandb")
pytestmark = pytest.mark.slow

# wandb gets a quarter of guard.io_timeout.
OVERRIDES = "run.wandb.project=test", "guard.io_timeout=24"


def environment(home, port):
    server = {"WANDB_BASE_URL": f"http://127.0.0.1:{port}", "WANDB_API_KEY": "0" * 40}
    local = {"HOME": home, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    return CPU_ENV | server | local | {"WANDB_ERROR_REPORTING": "false"}


def holds_every_row(run_dir, pattern):
    recorded = b"".join(log.read_bytes() for log in run_dir.glob(f"wandb/{pattern}/run-*.wandb"))
    return all(repr(loss).encode() in recorded for loss in column(run_dir, "loss"))


@contextmanager
def server_that_never_takes_the_rows():
    """Gives its port, and the bodies of the uploads that it leaves unanswered."""
    uploads = []
    done = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path.endswith("file_stream") or b"createRunFiles" in body:
                uploads.append(body)
                done.wait()
                return
            project = {"id": "1", "name": "test", "entity": {"id": "1", "name": "me"}}
            run = {"id": "1", "name": "run", "displayName": "run", "project": project}
            data = {"viewer": {"id": "1", "entity": "me"}, "upsertBucket": {"bucket": run}}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": data}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_port, uploads
        finally:
            done.set()
            server.shutdown()


def test_an_unreachable_wandb_logs_offline_and_training_goes_on(tmp_path, run_dir):
    output = train(run_dir, *OVERRIDES, env=environment(tmp_path, free_port()))
    assert "logs offline" in output
    assert "Traceback" not in output
    assert saved_steps(run_dir)[-1] == 8
    assert holds_every_row(run_dir, "offline-run-*")


def test_a_wandb_that_is_slow_to_finish_does_not_fail_the_job(tmp_path, run_dir):
    with server_that_never_takes_the_rows() as (port, uploads):
        output = train(run_dir, *OVERRIDES, env=environment(tmp_path, port))
    assert uploads
    assert "wandb did not finish: Timed out" in output
    assert "Traceback" not in output
    assert holds_every_row(run_dir, "run-*")


def test_wandb_without_a_key_is_refused_before_the_first_step(tmp_path, run_dir):
    env = environment(tmp_path, free_port()) | {"WANDB_API_KEY": ""}
    assert "run.wandb.offline=true" in train(run_dir, *OVERRIDES, env=env, expect=2)
