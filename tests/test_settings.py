"""The table of settings agrees with the documentation and with the public signatures."""

import dataclasses
import inspect
import re
import tomllib
from pathlib import Path

import pytest

import cachekit
from cachekit import _settings
from cachekit._options import FUNCTION_OPTION_NAMES, Options

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
SETTINGS_PAGE = (DOCS_DIRECTORY / "settings.md").read_text()
VARIABLES = {
    setting.variable: setting for setting in _settings.SETTINGS.values() if setting.variable
}


def test_every_setting_is_in_the_table():
    rows = {value for value in vars(_settings).values() if isinstance(value, _settings.Setting)}
    assert rows == set(_settings.SETTINGS.values())


def test_docs_list_every_variable():
    documented = set(re.findall(r"CACHEKIT_\w+", SETTINGS_PAGE))
    assert documented == {*VARIABLES, "CACHEKIT_REQUIRE_NATIVE"}  # Only the build reads that one.


def test_documented_store_arguments_and_defaults_match_the_table():
    rows = re.findall(r"(?m)^\| `(\w+)` \| `(\w+)` \| (.+?) \|", SETTINGS_PAGE)
    assert [name for name, _, _ in rows] == ["directory", *_settings.STORE_SETTINGS]
    assert [name for name, _, _ in rows] == list(inspect.signature(cachekit.Cache).parameters)
    for name, variable, default in rows:
        setting = _settings.SETTINGS[name]
        assert setting.variable == variable
        text = "" if default in ("None", "See below.") else default
        assert setting.parse(text, variable) == setting.default


def test_documented_examples_are_valid_and_differ_from_the_default(monkeypatch):
    examples = re.findall(r"`(CACHEKIT_(?!REQUIRE_NATIVE)\w+)=(\w+)`", SETTINGS_PAGE)
    assert examples
    for variable, text in examples:
        monkeypatch.setenv(variable, text)
        value, source = VARIABLES[variable].read_with_source()
        assert value != VARIABLES[variable].default
        assert source == variable


def test_docs_list_every_pyproject_key():
    page = (DOCS_DIRECTORY / "scripts.md").read_text()
    example = re.search(r"(?ms)^\[tool\.cachekit\]\n(.*?)^```", page)[1]
    names = {key.replace("-", "_") for key in tomllib.loads(example)}
    assert names == set(_settings.PYPROJECT_SETTINGS)


@pytest.mark.parametrize("function_name", ["cached_subfunction", "split"])
def test_keyword_parameters_match_the_options_dataclass(function_name):
    parameters = inspect.signature(getattr(cachekit, function_name)).parameters.values()
    keywords = {item.name for item in parameters if item.kind is item.KEYWORD_ONLY}
    fields = {field.name for field in dataclasses.fields(Options)}
    assert keywords == {*FUNCTION_OPTION_NAMES, "static_argnums", "static_argnames"}
    assert fields == {*FUNCTION_OPTION_NAMES, *_settings.PYPROJECT_SETTINGS, "strict", "verify"}


def test_function_overrides_enable_and_enable_overrides_environment(monkeypatch):
    assert Options().resolve().constants == "static"
    monkeypatch.setenv("CACHEKIT_CONSTANTS", "dynamic")
    monkeypatch.setenv("CACHEKIT_TILE", "8")
    assert (Options().resolve().constants, Options().resolve().tile) == ("dynamic", 8)
    assert Options(tile=0).resolve().tile == 0
    with cachekit.enable(constants="static"), cachekit.enable():
        assert Options().resolve().constants == "static"
        assert Options(constants="dynamic").resolve().constants == "dynamic"


def test_undo_removes_its_own_layer_among_equal_ones():
    with cachekit.enable(constants="static"), cachekit.enable(constants="dynamic"):
        cachekit.enable(constants="static").undo()
        assert Options().resolve().constants == "dynamic"


@pytest.mark.parametrize(
    "setting", _settings.SUBFUNCTION_SETTINGS.values(), ids=lambda setting: setting.name
)
def test_blank_variable_selects_the_default(monkeypatch, setting):
    monkeypatch.setenv(setting.variable, "  ")
    assert setting.read() == setting.default
