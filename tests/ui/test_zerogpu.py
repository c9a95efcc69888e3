"""ZeroGPU: the real `spaces` package and a browser, against a mock scheduler."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import expect

from kcmp_core.errors import RunStoppedError
from kcmp_core.models import gpu_queue
from tests.browser import find_free_port
from tests.fakes import UNDETECTED_AT, write_photos
from tests.ui.harness import TIMEOUT_SECONDS, AppClient

GRANTED = {"idle": True, "nvidiaIndex": 0, "nvidiaUUID": "gpu", "allowToken": "yes"}


@contextmanager
def run_scheduler(asked, quota_exhausted):
    """Accept each token once, which simulates its expiry before the next call."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            url_path, status, body = urlsplit(self.path), 200, GRANTED
            if url_path.path == "/schedule":
                query = dict(parse_qsl(url_path.query))
                if query.get("token") in (None, *(earlier["token"] for earlier in asked)):
                    status = 401
                elif quota_exhausted.is_set():
                    status, body = 429, {"left": 3, "wait": 3600}
                else:
                    asked.append(query)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def space(tmp_path):
    asked, quota_exhausted, port = [], threading.Event(), find_free_port()
    (tmp_path / "cgroup").write_text("0::/space")
    with run_scheduler(asked, quota_exhausted) as url_path:
        environment = os.environ | {
            "SPACE_ID": "owner/kcmp",
            "SPACES_ZERO_GPU": "true",
            "SPACES_ZERO_DEVICE_API_URL": url_path,
            "ZEROGPU_PROC_SELF_CGROUP_PATH": str(tmp_path / "cgroup"),
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
            "GRADIO_SERVER_PORT": str(port),
            "KCMP_HOME": str(tmp_path / "home"),
        }
        command = [sys.executable, "-m", "tests.ui.zerogpu_app"]
        root = Path(__file__).parents[2]
        with subprocess.Popen(
            command, cwd=root, env=environment, stdout=subprocess.PIPE, start_new_session=True
        ) as app:
            try:
                # The port opens earlier, while Gradio's start-up check still has a 3 s timeout.
                assert any(b"KCMP is running" in line for line in app.stdout)
                yield f"http://127.0.0.1:{port}/", asked, quota_exhausted
            finally:
                os.killpg(app.pid, signal.SIGKILL)  # With its forks.


@pytest.mark.browser
def test_zerogpu_each_call_has_fresh_token_and_photos_share_calls(space, open_page, tmp_path):
    url, asked, quota_exhausted = space
    page, tokens = open_page(url), count()

    def add_token(route):  # As Gradio's client and the Hub's frame do, for queued events alone.
        route.continue_(headers=route.request.headers | {"x-ip-token": f"a.e30.{next(tokens)}"})

    page.route("**/queue/join*", add_token)
    client = AppClient(url)
    client.http.cookies = {cookie["name"]: cookie["value"] for cookie in page.context.cookies()}
    client.add_photos(write_photos(tmp_path / "photos", 2))

    def run_task(task):
        client.call_checked("start_task", task=task)
        while client.get_job_state() == "running":
            page.wait_for_timeout(100)  # The browser's requests are routed only meanwhile.
        return client.get_job_state()

    quota_exhausted.set()
    assert run_task("run") == "failed"
    assert "exceeded your ZeroGPU quota" in client.get_text("run")
    quota_exhausted.clear()
    assert run_task("run") == "finished"
    assert len(asked) == 4  # The objects and the probes of both photos; target and reference.
    reserved = [int(query["durationSeconds"]) for query in asked]
    assert max(reserved) < 30
    assert len(set(reserved)) > 1

    photo = client.get_ids("photo", "photos")[0]
    with ThreadPoolExecutor() as threads:
        clicks = threads.submit(click_twice, client, photo)
        while not clicks.done():
            page.wait_for_timeout(100)
    clicks.result()
    assert len(asked) == 5  # One GPU call encodes the image; the CPU decodes clicks and hovers.
    expect(page.locator("#cookie-warning")).to_be_hidden(timeout=TIMEOUT_SECONDS * 1000)


def click_twice(client, photo):
    for x in range(2):
        preview = client.call_checked("preview_masks", photo=photo, point=[x, 0])
        assert bool(preview["candidates"]) == bool(x)  # The first click encodes the image.
        client.call_checked("segment_object", photo=photo, points=[[*UNDETECTED_AT, True]])


def test_gpu_queue_unclaimed_task_stops_job_and_never_runs(monkeypatch):
    monkeypatch.setattr(gpu_queue, "TIMEOUT_SECONDS", 0)
    task_queue, done = gpu_queue.GpuTaskQueue(), []
    with pytest.raises(RunStoppedError, match="only while this page is open"):
        task_queue.submit_and_wait(lambda: done.append(1))
    task_queue.run_pending_task()
    assert (done, task_queue.should_notify_client()) == ([], False)
