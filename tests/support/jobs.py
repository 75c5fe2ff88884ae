"""`pytest --job=NAME`. Every test belongs to exactly one job of the CI matrix."""

import re
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
# What, in a test's name, gives it to a backend. The first that matches holds.
BACKENDS = {
    "rocm_aiter": r"rocm|gfx\d|aiter",
    "cuda_sm100": r"sm100",
    "cuda_sm90": r"sm90",
    "cuda_sm80": r"sm8[069]",
}
# The jobs that share a folder. The last takes the tests that name no other. Any other folder is the core's.
FOLDERS = {
    "cpu": ("cpu",),
    "gpu": (*BACKENDS, "gpu_common"),
    "kit": (*BACKENDS, "cpu"),
    "nvidia": ("cuda_sm100", "cuda_sm80", "cuda_sm90"),
    "packaging": ("packaging",),
    "rocm": ("rocm_aiter",),
}
JOBS = ("core", *dict.fromkeys(job for jobs in FOLDERS.values() for job in jobs))


def jobs_in(path):
    return FOLDERS.get(path.relative_to(TESTS).parts[0], ("core",))


def job_of(path, name):
    *others, last = jobs_in(path)
    return next((job for job in others if re.search(BACKENDS[job], f"{path.name} {name}")), last)


def pytest_addoption(parser):
    parser.addoption("--job", action="append", choices=JOBS, help="run only this job's tests; may be repeated")


def pytest_configure(config):
    config.addinivalue_line("markers", "job(name): gives a test of the core's folders to another CI job")


def pytest_ignore_collect(collection_path, config):
    """A backend's folder may import its library, which the core's job does not have."""
    jobs = config.getoption("--job")
    if jobs and collection_path.parent == TESTS and collection_path.name in FOLDERS:
        return set(jobs).isdisjoint(jobs_in(collection_path)) or None
    return None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        marker = item.get_closest_marker("job")
        job = marker.args[0] if marker else job_of(item.path, item.name)
        if marker and (job not in JOBS or jobs_in(item.path) != ("core",)):
            raise pytest.UsageError(f"{item.nodeid} cannot be given to job {job}; see {__file__}")
        return job in jobs

    if jobs := config.getoption("--job"):
        config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
        items[:] = filter(is_wanted, items)
