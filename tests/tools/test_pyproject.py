"""Reading and updating `[tool.cachekit]` in the forms that users write."""

import pytest

from cachekit import CachekitError
from cachekit._options import Options
from cachekit._tools import pyproject

CANONICAL_TABLE = '[tool.cachekit]\nsplit = ["a.b:f"]\ntrace = "cached"\n'


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "pyproject.toml"


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_TABLE,
        "\ufeff" + CANONICAL_TABLE.replace("\n", "\r\n"),
        "[tool]\ncachekit = {split = ' a.b : f ', trace = 'Cached '}  # Café",
    ],
)
def test_equivalent_spellings_parse_equally(file, text):
    file.write_bytes(text.encode())
    assert pyproject.read_options(None) == Options(split=("a.b:f",), trace="cached")
    pyproject.write_split_names(["a.b:g"], "always", None)
    assert pyproject.read_options(None) == Options(split=("a.b:f", "a.b:g"), trace="cached")
    assert (b"\r\n" in file.read_bytes()) == ("\r\n" in text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[tool.cachekit]\nsplits = []",
            "splits is unknown. Did you mean split? It accepts split,",
        ),
        ("[tool.cachekit]\nsplit = [1]", "tool.cachekit.split must be a list of names"),
        ("[tool.cachekit]\nsplit = ['a.b']", "Did you mean a:b?"),
        ("[tool.cachekit]\ntrace = true", 'trace must be "always" or "cached", not True'),
        ("[tool.cachekit]\ndepends_on = 'a'\ndepends-on = 'b'", "given twice"),
        ("[tool.cachekit]\nsplit = [a:b]", "line 2"),
        ("[[tool.cachekit]]", "must be one table"),
        ("[tools.cachekit]", "should be [tool.cachekit]"),
        ("[tool.jax-cachekit]", "should be [tool.cachekit]"),
    ],
)
def test_malformed_table_raises_with_file_name(file, text, message):
    file.write_text(text)
    with pytest.raises(CachekitError) as caught:
        pyproject.read_options(None)
    assert message in str(caught.value) and str(file) in str(caught.value)


def test_utf16_file_is_rejected(file):
    file.write_text(CANONICAL_TABLE, encoding="utf-16")
    with pytest.raises(CachekitError, match="utf-8"):
        pyproject.read_options(None)


def test_nearest_table_takes_precedence(file, project):
    file.write_text(CANONICAL_TABLE)
    project.write("a/pyproject.toml", "[tool.cachekit]\ndepends_on = ['robot.xml']")
    project.write("a/b/pyproject.toml", "unrelated, and invalid TOML")
    options = pyproject.read_options("a/b/train.py")
    assert options == Options() and options.depends_on == (str(project.path / "a/robot.xml"),)
    assert pyproject.read_options("c/train.py").split == ("a.b:f",)


@pytest.mark.parametrize(
    "text", [None, "# Comment.\n[tool.ruff]\nfix  = true  # Yes.\n\n[project]\n"]
)
def test_write_preserves_other_lines(file, text):
    if text:
        file.write_text(text)
    for _ in range(2):
        assert pyproject.write_split_names(["a.b:f"], "cached", None) == file
    assert pyproject.read_options(None) == Options(split=("a.b:f",), trace="cached")
    assert set((text or "").splitlines()) <= set(file.read_text().splitlines())


RUFF = "[tool.ruff]\nx = nan\n"
BUILD = "[build-system]\nrequires = []\n"
MYPY = "[tool.mypy]\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "text",
    [
        RUFF + BUILD + MYPY,
        RUFF + BUILD + "[tool.cachekit]\n" + MYPY,
        RUFF + BUILD + "[tool.cachekit]\nsplit = 'z:z'  # Why.\n",
        "[tool.cachekit]\nsplit = [\n  'z:z',  # Why.\n]\n" + BUILD + RUFF,
        RUFF + BUILD + "[tool.ruff.lint]\n[tool.cachekit]\ntile = 8\n[tool.ruff.format]\n",
        "[tool]\ncachekit.split = ['z:z']\nruff.fix = true\ncachekit.tile = 8\n",
        "tool.cachekit.tile = 8\n" + BUILD,
        "tool.ruff.fix = true\n" + BUILD,
        "tool = {ruff = {fix = true}}\n",
        "\ufeff[project]\ndescription = '''\n[tool.cachekit]\n'''  # No line end",
    ],
)
def test_write_round_trips_with_only_insertions(file, text, newline):
    old = text.replace("\n", newline).encode()
    file.write_bytes(old)
    pyproject.write_split_names(["a.b:f"], "cached", None)
    options = pyproject.read_options(None)
    new = file.read_bytes()
    assert list(options.split) == (["z:z", "a.b:f"] if "z:z" in text else ["a.b:f"])
    assert options.trace == "cached"
    remaining = iter(new)
    assert all(byte in remaining for byte in old)
    assert new.count(b"\n") == new.count(newline.encode())


def test_write_preserves_symlink_and_permissions(file, project):
    link_target = project.write("target.toml", BUILD)
    link_target.chmod(0o640)
    file.symlink_to(link_target)
    pyproject.write_split_names(["a.b:f"], "cached", None)
    assert file.is_symlink() and link_target.stat().st_mode & 0o777 == 0o640
    assert "a.b:f" in link_target.read_text() and len(list(project.path.iterdir())) == 2


def test_lossy_edit_is_rejected(file, monkeypatch):
    text = "# Comment.\n" + CANONICAL_TABLE
    file.write_text(text)
    monkeypatch.setattr("tomlkit.dumps", lambda _: CANONICAL_TABLE.replace('f"', 'f", "a.b:g"'))
    with pytest.raises(CachekitError, match="without changing the rest"):
        pyproject.write_split_names(["a.b:g"], "cached", None)
    assert file.read_text() == text


@pytest.mark.parametrize("data", [b"[project", b"tool = 3", "# Café".encode("latin-1")])
def test_invalid_file_is_left_unchanged(file, data):
    file.write_bytes(data)
    with pytest.raises(CachekitError, match="Cannot write to"):
        pyproject.write_split_names(["a.b:f"], "cached", None)
    assert file.read_bytes() == data
