"""Time a whole audit in this checkout and in another one.

Each audit runs this file as a script, with the checkout on PYTHONPATH. It therefore has no relative
import, and uses only the documented API.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

_ROOT = Path(__file__).resolve().parents[2]


def run_benchmark(
    photos: Annotated[Path, typer.Option(help="A directory with images/ and captions.json.")],
    against: Annotated[str, typer.Option(help="A checkout's directory, or a revision.")] = "HEAD",
    count: Annotated[int, typer.Option(min=1, help="Photos in each group.")] = 3,
    endpoints: Annotated[
        bool, typer.Option(help="Caption recall alone, against instant endpoints on loopback.")
    ] = False,
) -> dict[str, object]:
    """Time an audit here and in another checkout, with model loading.

    This checkout goes first, so a download or a cold disk cache counts against it. Run it twice.
    """
    paths = sorted(photos.glob("images/[!.]*"))[: 2 * count]
    if len(paths) < 2 * count or not (photos / "captions.json").is_file():
        raise typer.BadParameter(f"{photos} needs captions.json and {2 * count} files in images/.")
    with tempfile.TemporaryDirectory() as name:
        directory, other_root = Path(name).resolve(), Path(against).resolve()
        for index, path in enumerate(paths):
            group_directory = directory / ("control" if index % 2 else "suspect")
            group_directory.mkdir(exist_ok=True)
            shutil.copy(path, group_directory)
        shutil.copy(photos / "captions.json", directory)
        if not (other_root / "kcmp_core").is_dir():
            archive, other_root = directory / "checkout.zip", directory / "checkout"
            if subprocess.call(["git", "archive", "-o", archive, against], cwd=_ROOT):
                raise typer.BadParameter(f"against={against!r} is no checkout or git revision.")
            shutil.unpack_archive(archive, other_root)
        with _serve_captions() as url:
            arguments = [url] if endpoints else []
            current = _time_subprocess(_ROOT, directory / "current", *arguments)
            other = _time_subprocess(other_root, directory / "other", *arguments)
    speedup = round(other["seconds"] / current["seconds"], 2)
    return {"speedup": speedup, "photos": 2 * count, "current": current, "other": other}


def _serve_captions() -> AbstractContextManager[str]:
    from benchmarks.speed.scan import create_caption_handler
    from tests.mock_server import run_mock_server

    return run_mock_server(create_caption_handler())


def _time_subprocess(root: Path, audit_directory: Path, *url: str) -> dict[str, Any]:
    # -P keeps this directory, whose click.py would shadow the library, off the module path.
    command = [sys.executable, "-P", __file__, str(audit_directory), *url]
    start = time.perf_counter()
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(root)})
    return {"seconds": round(time.perf_counter() - start, 1), **json.loads(output.splitlines()[-1])}


def _get_peak_gigabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(peak * (1 if sys.platform == "darwin" else 1024) / 1e9, 2)


def _run_audit(directory: Path, url: str = "") -> dict[str, object]:
    seconds: dict[str, float] = defaultdict(float)
    peaks: dict[str, float] = {}
    stage, start = "Starting and adding photos", time.perf_counter()

    def enter_stage(next_stage: str) -> None:
        nonlocal stage, start
        if next_stage != stage:
            seconds[stage] = round(seconds[stage] + time.perf_counter() - start, 1)
            peaks[stage] = _get_peak_gigabytes()
            stage, start = next_stage, time.perf_counter()

    import kcmp_core

    if Path(kcmp_core.__file__).parents[1] != Path(os.environ["PYTHONPATH"]):
        raise RuntimeError(f"Imported {kcmp_core.__file__}, not the checkout on PYTHONPATH.")
    with suppress(ImportError):  # A checkout without this function tunes the process by itself.
        from kcmp_core.models.lifecycle import enable_process_tuning

        enable_process_tuning()
    with kcmp_core.Audit(directory) as audit:
        if url:
            audit.change_settings(signals=["caption_recall"])
            audit.use(f"server:target@{url}/v1", reference=f"server:reference@{url}/v1")
        audit.add_photos(directory.parent / "suspect")
        audit.add_photos(directory.parent / "control", "control")
        audit.apply_manifest(directory.parent / "captions.json")
        audit.run(on_progress=lambda progress: enter_stage(progress.stage))
        enter_stage("Results")
        audit.results()
        enter_stage("")
        return {
            "cpu_seconds": round(time.process_time(), 1),
            "peak_gigabytes": _get_peak_gigabytes(),
            "stage_seconds": seconds,
            "peak_gigabytes_by_end_of_stage": peaks,
            "signals": audit.settings.signals,
            "queries": {entry.role: entry.usage.queries for entry in audit.usage()},
        }


if __name__ == "__main__":
    print(json.dumps(_run_audit(Path(sys.argv[1]), *sys.argv[2:])))
