"""Packaging, supported versions, and a wheel installed outside the checkout."""

import ast
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import warnings
from pathlib import Path
from zipfile import ZipFile

import pytest

from kcmp_core.cli.main import main
from kcmp_core.config import Lineup
from kcmp_core.ingest.examples import write_example_photos
from kcmp_core.models import devices
from kcmp_core.models.factory import create_model
from kcmp_core.models.lifecycle import unload_models
from kcmp_core.models.vision.factory import create_toolkit
from tests.browser import find_free_port, wait_for_port
from tests.ui.harness import AppClient

ROOT = Path(__file__).parents[1]
ADDED_FILES = ("added/__init__.py", "added/nested/__init__.py", "added/nested/data.csv")
PRINT_HUB_TIMEOUTS = """
import os
from huggingface_hub import constants
names = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
print(*(getattr(constants, name) for name in names), *(os.environ[name] for name in names))
"""


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, directory / "source", ignore=ignored)
    for package in ("kcmp_core", "ui"):
        (source / package / "added/nested").mkdir(parents=True)
        for name in ADDED_FILES:
            (source / package / name).touch()
    pip = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "-w", directory, source], check=True)
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def kcmp_executable(wheel_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("environment")
    venv.create(directory, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", {"base": directory, "platbase": directory})
    python = shutil.which("python", path=paths["scripts"])
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps"]
    subprocess.run([*pip, wheel_path], check=True)
    # Shares the dependencies, but not their directory's .pth files, which point to the checkout.
    Path(paths["purelib"], "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return shutil.which("kcmp", path=paths["scripts"])


def run_command(command, directory, **variables):
    environment = os.environ | variables
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def test_wheel_top_level_names_are_project_specific(wheel_path):
    with ZipFile(wheel_path) as archive:
        top_level_names = {name.partition("/")[0] for name in archive.namelist()}
    assert {top for top in top_level_names if not top.endswith(".dist-info")} == {
        "kcmp_core",
        "kcmp_ui",
    }


def test_wheel_contains_every_source_file_and_new_subpackages(wheel_path):
    directories = {"kcmp_core": "kcmp_core", "kcmp_ui": "ui", "kcmp_ui/assets": "assets"}
    expected = {f"{top}/{name}" for top in ("kcmp_core", "kcmp_ui") for name in ADDED_FILES}
    for package, directory in directories.items():
        expected |= {
            f"{package}/{path.relative_to(ROOT / directory).as_posix()}"
            for path in (ROOT / directory).rglob("[!.]*")
            if path.is_file() and "__pycache__" not in path.parts
        }
    with ZipFile(wheel_path) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("pattern", ["app.py", "kcmp_core/**/*.py", "ui/**/*.py"])
def test_source_parses_as_python_3_12(pattern):
    modules = [
        ast.parse(path.read_bytes(), path, feature_version=(3, 12)) for path in ROOT.glob(pattern)
    ]
    assert modules


@pytest.mark.parametrize(
    "imports",
    ["kcmp_core", "ui", "huggingface_hub.constants, kcmp_core"],
)
def test_import_lowers_only_excessive_hub_timeouts(imports):
    timeouts = {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_DOWNLOAD_TIMEOUT": "300"}
    result = run_command(
        [sys.executable, "-c", f"import {imports}{PRINT_HUB_TIMEOUTS}"], ROOT, **timeouts
    )
    assert result.stdout.split() == ["86400", "300", "86400", "300"], result.stderr


@pytest.mark.parametrize("module", ["kcmp_core.audit", "kcmp_ui", "ui.server.demo", "tests.fakes"])
def test_deprecation_warning_in_project_module_raises(module):
    with pytest.raises(DeprecationWarning):
        warnings.warn_explicit("deprecated", DeprecationWarning, "module.py", 1, module)


@pytest.mark.parametrize("command", [[], ["audit"], ["report"], ["lab"]])
def test_help_shows_no_type_beside_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([*command, "--help"])
    output = capsys.readouterr().out
    assert "Show this message and exit" in " ".join(output.split())
    assert "<bool>" not in output


def test_installed_app_serves_pages_and_assets(kcmp_executable, tmp_path):
    port = find_free_port()
    command = [kcmp_executable, "app", "--port", str(port), "--home", tmp_path / "home"]
    with subprocess.Popen(command, cwd=tmp_path) as app:
        try:
            wait_for_port(port, app)
            client = AppClient(f"http://127.0.0.1:{port}")
            assert "See a recorded demo" in client.get_text("home")
            assert client.http.get("/kcmp/web/page.js").status_code == 200
        finally:
            app.kill()


def test_installed_command_offline_without_models_names_missing_model(kcmp_executable, tmp_path):
    photo = write_example_photos(tmp_path / "photos")[1]
    offline_variables = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "no-models")}
    result = run_command(
        [kcmp_executable, "audit", photo, "--out", "audit"], tmp_path, **offline_variables
    )
    assert result.returncode == 1
    assert "SmolVLM-256M-Instruct is not on this machine" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.models
def test_installed_command_offline_with_cached_models_writes_report(kcmp_executable, tmp_path):
    toolkit = create_toolkit(Lineup(), create_model(devices.get_default_helper()), {})[0]
    models = toolkit.helper, toolkit.detector, toolkit.segmenter, toolkit.embedder
    for model in (create_model(devices.SMALL_TARGET), *models):
        model.load()  # Downloads it.
        unload_models(should_keep=lambda _: False)
    examples = {path.stem: path for path in write_example_photos(tmp_path / "photos")}
    command = [kcmp_executable, "audit", examples["coffee"], "--out", "audit", "-N", "2", "--json"]
    command += ["--controls", examples["motorcycle_left"], "--signals", "probes"]
    result = run_command(command, tmp_path, HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stderr
    assert "small local model" in result.stderr

    report = json.loads(result.stdout)
    assert report["verdict"] == "cannot_tell"
    assert {photo["group"] for photo in report["photos"]} == {"suspect", "control"}
    probes = [probe for photo in report["photos"] for probe in photo["probes"]]
    assert {probe["kind"] for probe in probes} == {"shape", "color"}
    kept = [probe for probe in probes if probe["kept"]]
    assert len(kept) >= 2
    for probe in kept:
        assert probe["answer"] in probe["options"]
        assert len(set(probe["options"])) == 4
        assert 0 <= probe["filter_score"] <= 1
        assert 0 <= probe["accuracy"] <= 1
    assert run_command([kcmp_executable, "report", "audit"], tmp_path).returncode == 0
    assert "coffee.png" in (tmp_path / "audit/report/report.html").read_text(encoding="utf-8")
