import os

from hypothesis import settings

if "PYTEST_XDIST_WORKER" in os.environ:  # Parallel workers must not compete for every core.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // 2)))

# Limits the Hub's timeouts before a test module imports huggingface_hub.
import kcmp_core  # noqa: F401

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Start the files with real models first, so that no worker begins one when the other ends."""
    slow_paths = {item.path for item in items if item.get_closest_marker("models")}
    items.sort(key=lambda item: item.path not in slow_paths)
