"""The API reference matches the code, and the links in the manual resolve."""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import pytest

import cachekit

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# An item of the reference is `owner.name` or `owner.name(parameters)`, alone in a line or a cell.
ITEMS = re.findall(
    r"(?m)^(?:\| )?`(\w+)\.(\w+)(\(.*?\))?`(?: \||$)", (ROOT / "docs/api.md").read_text()
)


def get_result_class(function):
    """Return the class that `function` returns, alone or in a list, or yields to `with`."""
    returned = typing.get_type_hints(inspect.unwrap(function))["return"]
    return (*typing.get_args(returned), returned)[0]


# The reference lists every public member of these.
FULLY_DOCUMENTED = {
    "cachekit": cachekit,
    "cache": cachekit.Cache,
    "event": cachekit.Event,
    "log": cachekit.Log,
    "step": type(cachekit.cached_subfunction(abs)),
}
OWNERS = FULLY_DOCUMENTED | {
    "comparison": get_result_class(cachekit.compare),
    "enabled": get_result_class(cachekit.enable),
    "found": get_result_class(cachekit.suggest),
    "job": get_result_class(cachekit.warm_many),
    "report": get_result_class(cachekit.watch),
    "splitting": get_result_class(cachekit.split),
}


def list_public_names(owner):
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    return {x for x in [*dir(owner), *(field.name for field in fields)] if not x.startswith("_")}


def format_signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


@pytest.mark.parametrize("owner", FULLY_DOCUMENTED)
def test_the_reference_lists_every_public_name(owner):
    assert {name for x, name, _ in ITEMS if x == owner} == list_public_names(
        FULLY_DOCUMENTED[owner]
    )


def test_reference_signatures_match_the_code():
    for owner, name, signature in ITEMS:
        assert name in list_public_names(OWNERS[owner]), f"{owner}.{name}"
        member = getattr(OWNERS[owner], name, None)
        if signature or inspect.isfunction(member):
            assert signature == format_signature(member), f"{owner}.{name}"


def test_code_map_lists_every_package_and_only_existing_paths():
    source = ROOT / "src/cachekit"
    text = (ROOT / "docs/how-it-works.md").read_text()
    packages = {x.parent.name for x in source.glob("*/__init__.py")}
    assert set(re.findall(r"(?m)^\| `(\w+)/` \|", text)) == packages
    assert [x for x in re.findall(r"`(_\w+/[\w/.]*)`", text) if not (source / x).exists()] == []


def read_prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", read_prose(page)):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        assert not anchor or anchor in list_anchors(target), f"{file}#{anchor}"
