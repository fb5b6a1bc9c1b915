import gc
import os

import pytest
from helpers import Project

# Tests and the processes that they start must not see the developer's settings.
for name in list(os.environ):
    if name.startswith("CACHEKIT_") or name == "JAX_COMPILATION_CACHE_DIR":
        del os.environ[name]
# Each test has an empty cache, so under `make gpu` each would repeat the self-test.
if "cuda" in os.environ.get("JAX_PLATFORMS", ""):
    os.environ["CACHEKIT_SELF_TEST"] = "0"
gc.set_threshold(50_000)  # At the default, the collector takes a tenth of each trace.


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help="run the first case of each test that is not slow and starts no subprocess",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "project" in item.fixturenames:
            item.add_marker("project")
    if config.getoption("quick"):
        first_cases = {}
        for item in items:
            if not (item.get_closest_marker("project") or item.get_closest_marker("slow")):
                first_cases.setdefault((item.path, item.originalname), item)
        items[:] = first_cases.values()


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """What has been imported or cached so far stays, so no collection needs to walk it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """Every test has an empty cache of its own."""
    monkeypatch.setenv("CACHEKIT_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["native", "callback"])
def boundary(request):
    return request.param


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
