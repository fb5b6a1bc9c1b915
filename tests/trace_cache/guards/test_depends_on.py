"""A path in `depends_on` is keyed by its contents, at any nesting depth."""

import os
import types
from pathlib import Path

import jax
import pytest

import cachekit
from cachekit import cached_subfunction

FILE = Path("assets/gain.txt")
DEPENDS_ON_VALUES = {
    "path": FILE,
    "string": str(FILE),
    "bytes": bytes(FILE),
    "directory": Path("assets"),
    "directory as a string": ["assets"],
    "pattern": "assets/*.txt",
    "home": "~/assets",
    "nested list": [[FILE], "v1"],
    "dictionary": {"gain": FILE},
    "key": {FILE: "gain"},
    "set": {str(FILE)},
    "attribute": types.SimpleNamespace(file=FILE),
    "linked directory": Path("robot"),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("assets", "robot"):
        os.mkdir(name)
    for link, target in {"meshes": "../assets", "itself": ".", "dangling": "nowhere"}.items():
        os.symlink(target, f"robot/{link}")
    FILE.write_text("2")


def decorate(depends_on):
    fun = lambda x: x * float(Path("assets/gain.txt").read_text())  # noqa: E731
    return cached_subfunction(fun, trace="cached", depends_on=depends_on)


@pytest.mark.parametrize("case_name", DEPENDS_ON_VALUES)
def test_depends_on_tracks_file_contents(case_name):
    assert decorate(DEPENDS_ON_VALUES[case_name])(1.0) == 2
    with cachekit.record() as log:
        assert decorate(DEPENDS_ON_VALUES[case_name])(1.0) == 2
    assert log.traces == 0
    FILE.write_text("3")
    assert decorate(DEPENDS_ON_VALUES[case_name])(1.0) == 3


@pytest.mark.parametrize("depends_on", [FILE, ()], ids=["named", "not named"])
def test_new_outer_trace_detects_file_change(depends_on):
    cached = decorate(depends_on)
    assert jax.jit(lambda x: cached(x))(1.0) == 2
    FILE.write_text("3.0")
    assert jax.jit(lambda x: cached(x))(1.0) == 3


def test_unreadable_path_raises():
    with pytest.raises(cachekit.CachekitError, match=r"missing\.xml of depends_on: No such file"):
        decorate({"robot": [Path("missing.xml")]})(1.0)
    os.mkfifo("assets/pipe")
    with pytest.raises(cachekit.CachekitError, match="pipe of depends_on: it is not a regular"):
        decorate("assets")(1.0)
