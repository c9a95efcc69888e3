"""The Gradio endpoints, the login, and mounting the app."""

from base64 import b64encode

import gradio as gr
import httpx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError

from kcmp_core import InputError
from tests.fakes import write_photos
from tests.ui.harness import AppClient, run_app, wait_until
from ui.app import KcmpApp
from ui.server.config import ServerConfig


@pytest.fixture
def connect():
    clients = []

    def create_client(url, **options):
        options |= {"verbose": False, "analytics_enabled": False}
        clients.append(Client(url, httpx_kwargs={"timeout": 120}, **options))
        return clients[-1]

    yield create_client
    for client in clients:
        client.close()


def test_api_on_loopback_runs_audit_that_page_lists(app, connect, tmp_path):
    url, models = app
    client, photos = connect(url), write_photos(tmp_path / "photos", 2)
    (sidecar := photos[0].with_suffix(".txt")).write_text("A red boat on the quay")
    suspects, controls = [handle_file(photos[0]), handle_file(sidecar)], [handle_file(photos[1])]
    created = client.predict(suspects, controls, name="Boats", api_name="/create_audit")
    audit_id = created.pop("audit_id")
    assert created == {"suspects": 1, "controls": 1, "warnings": []}
    stale = client.predict(audit_id, api_name="/estimate_run")
    client.predict(audit_id, "openai:m", api_key="sk-own", api_name="/select_model")
    with pytest.raises(AppError, match="were changed"):
        client.predict(audit_id, stale["estimate_id"], api_name="/start_run")
    with pytest.raises(AppError, match="Check the max queries: it must be a whole number"):
        client.predict(audit_id, "", "many", api_name="/start_run")
    estimate = client.predict(audit_id, api_name="/estimate_run")
    assert (estimate["recipients"], models.requests) == (["api.openai.com"], [])
    client.predict(audit_id, estimate["estimate_id"], api_name="/start_run")
    wait_until(lambda: client.predict(audit_id, api_name="/get_status")["state"] != "running")
    results = client.predict(audit_id, api_name="/get_results")
    page = AppClient(url)
    page.audit = audit_id
    assert results["verdict"] == page.download_file("json").json()["verdict"]
    assert "A red boat on the quay" in page.get_text("photos")
    for path in ("upload", "queue/join", "call/get_status"):
        for headers in (
            {"host": "rebound.example"},
            {"sec-fetch-site": "cross-site"},
            {"origin": "http://other.example"},
        ):
            assert page.http.post(f"/gradio_api/{path}", headers=headers).status_code == 403


def test_api_on_shared_host_applies_login_isolation_and_limits(connect, tmp_path):
    login, photos = ("ann", "secret"), write_photos(tmp_path / "photos", 2)
    limits = {"max_session_bytes": 3_000_000, "max_audit_photos": 1}
    with run_app(tmp_path, is_shared=True, api_enabled=True, auth=login, **limits) as (url, models):
        for path in ("kcmp/audits/demo/files/audit", "gradio_api/upload", "gradio_api/info"):
            assert httpx.get(url + path, trust_env=False).status_code == 401
        owner, other = connect(url, auth=login), connect(url, auth=login)
        created = owner.predict([*map(handle_file, photos)], api_name="/create_audit")
        assert "can hold 1 photos" in created["warnings"][0]
        assert owner.predict(created["audit_id"], api_name="/get_status")["state"] == "idle"
        with pytest.raises(AppError, match="not here"):
            other.predict(created["audit_id"], api_name="/get_status")
        with pytest.raises(AppError, match="your own API key"):
            owner.predict(created["audit_id"], "openai:m", api_name="/select_model")
        assert models.created == []
        with httpx.Client(base_url=url, cookies=owner.cookies, trust_env=False) as http:
            (batch,) = http.post("/gradio_api/upload", files={"files": ("a.jpg", b"x")}).json()
            oversized = http.post("/gradio_api/upload", files={"files": bytes(3_000_000)})
        assert "can keep 3 MB" in oversized.text
        with httpx.Client(base_url=url, cookies=other.cookies, trust_env=False) as http:
            for path in (batch, str(photos[0]), f"{url}favicon.ico"):
                data = [[{"path": path, "meta": {"_type": "gradio.FileData"}}], None, "", "", None]
                event = http.post("/gradio_api/call/create_audit", json={"data": data}).json()
                stream = http.get(f"/gradio_api/call/create_audit/{event['event_id']}").text
                assert "upload cannot be found" in stream


@pytest.mark.parametrize(
    ("is_shared", "host", "expected"),
    [(False, "localhost", (200, 200)), (False, "lan.example", (403, 403)), (True, "a", (200, 403))],
)
def test_mount_under_prefix_keeps_routes_and_access_control(tmp_path, is_shared, host, expected):
    parent = KcmpApp(ServerConfig(tmp_path, is_shared=is_shared)).mount(FastAPI(), "/audit")
    http = TestClient(parent, base_url=f"http://{host}")
    paths = ("/audit/kcmp/web/events.js", "/audit/gradio_api/info")
    responses = [http.get(path, headers={"host": "localhost"}) for path in paths]
    assert tuple(response.status_code for response in responses) == expected
    assert http.post("/audit/gradio_api/component_server", files={"a": b"x"}).status_code == 403


def test_create_audit_data_urls_are_files_and_other_strings_are_refused(app, connect, tmp_path):
    client, [photo] = connect(app[0]), write_photos(tmp_path / "photos", 1)
    urls = [
        f"data:image/png;name=boat.png;base64,{b64encode(photo.read_bytes()).decode()}",
        "data:text/plain;name=boat.txt,A%20red%20boat",
    ]
    page = AppClient(app[0])
    page.audit = client.predict(urls, api_name="/create_audit")["audit_id"]
    assert "A red boat boat.png" in page.get_text("photos")
    for text in (str(photo), photo.as_uri(), app[0], "data:no comma", "data:;base64,A"):
        with pytest.raises(AppError, match="valid data: URL"):
            client.predict([text], api_name="/create_audit")


def test_mount_gradio_app_without_routes_fails_at_startup(tmp_path):
    parent = gr.mount_gradio_app(FastAPI(), KcmpApp(ServerConfig(tmp_path)), "/audit")
    with pytest.raises(InputError, match=r"demo\.mount"), TestClient(parent):
        pass


@pytest.mark.parametrize("options", [{"share": True}, {"server_name": "0.0.0.0"}])
def test_launch_private_app_in_public_is_rejected(tmp_path, monkeypatch, options):
    monkeypatch.setattr("gradio.Blocks.launch", lambda *_, **__: pytest.fail("It was launched."))
    with pytest.raises(InputError, match="KCMP_SHARED"):
        KcmpApp(ServerConfig(tmp_path)).launch(**options)
