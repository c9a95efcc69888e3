"""Launch Chromium without background traffic, and find and await the ports of test servers."""

import os
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from playwright.sync_api import Browser

_EXECUTABLES = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
)


@contextmanager
def launch_chromium() -> Iterator["Browser"]:
    """Yield the browser at KCMP_CHROMIUM, else one on PATH, else the one that Playwright has."""
    from playwright.sync_api import sync_playwright

    path = os.environ.get("KCMP_CHROMIUM") or next(
        filter(None, map(shutil.which, _EXECUTABLES)), None
    )
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, args=list(_FLAGS))
        try:
            yield browser
        finally:
            browser.close()


def find_free_port() -> int:
    """Return a port below the ephemeral range, where no client socket takes it meanwhile."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_for_port(port: int, app: "subprocess.Popen[bytes]") -> None:
    """Block until `port` accepts connections, or raise if the process `app` exits."""
    while app.poll() is None:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.02)
    raise RuntimeError(f"The app ended with status {app.returncode} before it listened.")
