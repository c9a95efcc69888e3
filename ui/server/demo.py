"""The demo: a recorded audit of the example photos, which opens without loading a model."""

import tempfile
import threading
from functools import cache
from pathlib import Path
from typing import NoReturn

from kcmp_core import Audit, InputError

from .. import ASSETS
from .workspace import AuditHandle

DEMO_ID = "demo"
DEMO_DIRECTORY = ASSETS / "demo"
ARCHIVE_PATH, LAB_SCORES_PATH = DEMO_DIRECTORY / "audit.zip", DEMO_DIRECTORY / "lab.json"
EXPOSURE_DIRECTORY = DEMO_DIRECTORY / "exposure"  # The lab's scores.json, as RECIPE.json.
_lock = threading.Lock()


def get_demo_handle() -> AuditHandle:
    """Return the demo, which is extracted on first use."""
    with _lock:
        return _import_demo()[0]


@cache
def _import_demo() -> tuple[AuditHandle, tempfile.TemporaryDirectory[str]]:
    directory = tempfile.TemporaryDirectory(prefix="kcmp-demo-", ignore_cleanup_errors=True)
    audit = Audit.import_archive(ARCHIVE_PATH, Path(directory.name) / "Demo", opener=_reject_model)
    return AuditHandle(DEMO_ID, "Demo", audit, is_demo=True), directory


def _reject_model(*args: object, **options: object) -> NoReturn:
    raise InputError("This is a recording, which asks no model. Make a copy of it to run it.")
