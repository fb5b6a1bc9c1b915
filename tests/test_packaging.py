"""The package builds, and runs outside the checkout, with and without a compiler."""

import importlib.metadata
import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
CHECK_SCRIPT = """
import jax, cachekit, warnings
warnings.simplefilter("ignore")
assert jax.jit(cachekit.cached_subfunction(lambda x: x * 2))(3) == 6
assert "installed" in cachekit.__file__, cachekit.__file__
print(cachekit.Cache().info()["boundary"], len(cachekit.Cache().ls()))
"""


def run_command(*command, cwd=None, **env):
    env = {**os.environ, **env}
    process = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=400)
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_uv(*arguments, **env):
    return run_command(
        sys.executable, "-m", "uv", *map(str, arguments), "--python", sys.executable, **env
    )


def install_and_run(source, tmp_path, **env):
    """Install `source`, and return the boundary and the entry count that the script prints."""
    target = tmp_path / "installed"
    run_uv("pip", "install", "--no-deps", "--target", target, source, **env)
    assert (target / "cachekit/py.typed").exists() and (target / "bin/cachekit").exists()
    assert next(importlib.metadata.distributions(path=[str(target)])).name == "jax-cachekit"
    # Without `site`, an editable install of the checkout cannot be imported.
    path = os.pathsep.join([str(target), *site.getsitepackages()])
    return run_command(
        sys.executable, "-S", "-c", CHECK_SCRIPT, cwd=tmp_path, PYTHONPATH=path
    ).strip()


@pytest.fixture
def checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "*.so", "build", "gpu-kit", "tests", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)


def test_wheel_built_from_sdist_has_native_boundary(checkout, tmp_path):
    if not (
        wheel := os.environ.get("BUILT_WHEEL")
    ):  # CI passes a wheel that it has built this way.
        run_uv("build", checkout, "--out-dir", tmp_path / "dist", CACHEKIT_REQUIRE_NATIVE="1")
        (wheel,) = (tmp_path / "dist").glob("*.whl")
    assert install_and_run(wheel, tmp_path) == "native 1"


def test_git_install_without_compiler_uses_callback_boundary(checkout, tmp_path):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run_command("git", *command, cwd=checkout)
    url = f"jax-cachekit @ git+file://{checkout}"
    with pytest.raises(AssertionError, match="CMake"):
        install_and_run(url, tmp_path, CXX="false", CACHEKIT_REQUIRE_NATIVE="1")
    output = install_and_run(url, tmp_path, CXX="false", CACHEKIT_REQUIRE_NATIVE="0")
    assert output == "callback 1"
