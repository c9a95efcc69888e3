"""Time `kcmp scan`, from the command's start, against an endpoint on loopback."""

import csv
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from kcmp_core.lexicon import nouns
from kcmp_core.models.health_check import IMAGE_CHECK_REQUEST
from tests.mock_server import MockRequest, MockResponse, make_completion, run_mock_server

from .workload import generate_jpeg, time_call

_CONCURRENCY = 32
_FIRST_REPLY_SEED = 10**6  # Lower seeds give the captions of the photos.


def run_benchmark(
    photos: Annotated[int, typer.Option(min=1, help="Generated photos in the large scan.")] = 5000,
    latency: Annotated[float, typer.Option(help="Its endpoint's seconds per reply.")] = 0.0,
) -> dict[str, object]:
    """Scan one photo against an instant endpoint, and then many."""
    return {"one_photo": _time_scan(1, 0), "many_photos": _time_scan(photos, latency)}


def generate_caption(seed: int) -> str:
    """Return a sentence about objects that are drawn with `seed`."""
    names = [entry.name for entry in random.Random(seed).sample(nouns.load_entries(), 4)]
    return "A {} and a {} next to a {} with a {}.".format(*names)


def create_caption_handler() -> Callable[[MockRequest], MockResponse]:
    """Return a mock endpoint that passes the image check, and never repeats a caption."""
    seeds = count(_FIRST_REPLY_SEED)

    def answer_request(request: MockRequest) -> MockResponse:
        is_check = request.prompt == IMAGE_CHECK_REQUEST.prompt
        return make_completion("Green" if is_check else generate_caption(next(seeds)))

    return answer_request


def _time_scan(photo_count: int, latency: float) -> dict[str, float]:
    handler, arrivals = create_caption_handler(), []

    def answer_request(request: MockRequest) -> MockResponse:
        arrivals.append(time.perf_counter())
        time.sleep(latency)
        return handler(request)

    with tempfile.TemporaryDirectory() as directory, run_mock_server(answer_request) as url:
        _write_photos(Path(directory, "photos"), photo_count)
        command = [sys.executable, "-m", "kcmp_core", "scan", "photos", "--out", "scan", "--json"]
        command += ["--captions", "photos/captions.csv", "--target", f"server:model@{url}/v1"]
        start = time.perf_counter()
        seconds, _ = time_call(
            lambda: subprocess.run(command, cwd=directory, capture_output=True, check=True)
        )
    return {
        "photos": photo_count,
        "queries": len(arrivals),
        "seconds": round(seconds, 1),
        "seconds_before_first_query": round(arrivals[0] - start, 1),
        "seconds_querying": round(arrivals[-1] - arrivals[0] + latency, 1),
        "endpoint_limit_seconds": round(len(arrivals) * latency / _CONCURRENCY, 1),
        "peak_gigabytes": round(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6, 2),
    }


def _write_photos(directory: Path, photo_count: int) -> None:
    directory.mkdir()
    for index in range(photo_count):
        (directory / f"{index}.jpg").write_bytes(generate_jpeg(index))
    with (directory / "captions.csv").open("w", newline="") as file:
        rows = [(f"{index}.jpg", generate_caption(index)) for index in range(photo_count)]
        csv.writer(file).writerows([("file", "caption"), *rows])
