"""Arbitrary bytes parse as an entry or raise a clean error, and format 1 stays readable."""

import hashlib
import io
import struct
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from cachekit import Cache, CachekitError
from cachekit._cache.storage import bundle, entry
from cachekit._cache.storage.entry import CacheEntry, Description, Header, UnreadableEntryError

FORMAT_1_BUNDLE = Path(__file__).with_name("format-1.zip")
KEY = "ab" * 32
VALID_ENTRY = entry.encode_entry(
    Header(KEY, "program", "step"), Description({"a": "b"}), b"code" * 50
)
fuzz_settings = settings(
    max_examples=400, deadline=None, database=None, suppress_health_check=HealthCheck
)
EDITS = st.lists(
    st.tuples(st.integers(0, 999), st.integers(0, 9), st.binary(max_size=9)), max_size=4
)


def apply_edits(data, edits):
    for offset, length, replacement in edits:
        offset %= len(data) + 1
        data = data[:offset] + replacement + data[offset + length :]
    return data


def append_checksum(body):
    return body + hashlib.sha256(body).digest()


def make_zip(members, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


@seed(1)
@fuzz_settings
@given(st.one_of(st.binary(), EDITS.map(lambda edits: apply_edits(VALID_ENTRY, edits))))
def test_modified_entry_is_rejected(data):
    if data != VALID_ENTRY:
        with pytest.raises(UnreadableEntryError):
            CacheEntry(data)


@seed(2)
@fuzz_settings
@given(EDITS)
def test_modified_entry_with_valid_checksum_parses_or_is_rejected(edits):
    data = append_checksum(apply_edits(VALID_ENTRY[:-32], edits))
    try:
        parsed = CacheEntry(data)
        parsed.verify_contents()
    except UnreadableEntryError as error:
        assert str(error).startswith("it")
    else:
        assert entry.read_header(io.BytesIO(data)) == parsed.header
        assert len(parsed.decompress_payload()) == 200


@seed(3)
@fuzz_settings
@given(EDITS, st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
def test_modified_bundle_yields_only_intact_entries(tmp_path, edits, compression):
    path = tmp_path / "bundle.zip"
    path.write_bytes(apply_edits(make_zip({f"{KEY}.entry": VALID_ENTRY}, compression), edits))
    try:
        members = list(bundle.read_bundle(path, ""))
    except CachekitError as error:
        assert str(path) in str(error)
    else:
        assert all(isinstance(parsed, str) or parsed.data == VALID_ENTRY for _, parsed in members)


@pytest.mark.parametrize(
    ("offset", "section"), [(12, "header"), (20, "description"), (24, "payload")]
)
def test_section_size_over_limit_is_rejected(offset, section):
    body = bytearray(VALID_ENTRY[:-32])
    struct.pack_into("<I", body, offset, entry.MAX_SECTION_BYTES[section] + 1)
    with pytest.raises(UnreadableEntryError, match=f"{section} is over the limit"):
        CacheEntry(append_checksum(bytes(body)))


def test_payload_larger_than_stated_size_is_rejected():
    body = bytearray(
        entry.encode_entry(Header(KEY, "program", ""), Description({}), bytes(64 << 20))[:-32]
    )
    struct.pack_into("<Q", body, 24, 10)
    with pytest.raises(UnreadableEntryError, match="not of the stated size"):
        CacheEntry(append_checksum(bytes(body))).decompress_payload()


def test_zip_bomb_is_rejected(tmp_path):
    path = tmp_path / "bundle.zip"
    path.write_bytes(make_zip({f"{KEY}.entry": bytes(64 << 20)}, zipfile.ZIP_DEFLATED))
    with pytest.raises(CachekitError, match="over the limit"):
        Cache().import_bundle(path)


def test_bundle_member_names_are_not_used_as_paths(tmp_path, cache_dir):
    path = tmp_path / "bundle.zip"
    path.write_bytes(
        make_zip(
            {"../evil": b"x", f"../../{KEY}.entry": VALID_ENTRY, "0" * 64 + ".entry": VALID_ENTRY}
        )
    )
    result = Cache().import_bundle(path)
    assert (result.imported, len(result.refused)) == (1, 2)
    assert set(tmp_path.iterdir()) == {path, cache_dir}
    assert [item.key for item in Cache().ls()] == [KEY]


def test_signature_is_verified_before_header_is_parsed():
    signed = entry.encode_entry(Header(KEY, "program", "step"), Description({}), b"code", "secret")
    assert (
        CacheEntry(signed, "secret").decompress_payload()
        == CacheEntry(signed).decompress_payload()
        == b"code"
    )
    for data in (VALID_ENTRY, append_checksum(signed[:-32].replace(b'{"key"', b"!!!!!!"))):
        with pytest.raises(entry.InvalidSignatureError):
            CacheEntry(data, "secret")


def test_format_1_is_readable():
    """The bundle holds `lambda x: x * 2` named "double", for f32[3], signed with "fixture"."""
    cache = Cache(secret="fixture")
    result = cache.import_bundle(FORMAT_1_BUNDLE)
    assert (result.imported, result.refused, cache.verify()) == (4, {}, [])
    (program,) = [item for item in cache.ls() if item.kind == "program"]
    assert (program.name, program.shapes, program.platform) == ("double", "f32[3]", "cpu")
    assert cache.show(program.key)["arguments"] == {"x": "f32[3]"}
    explanations = cache.explain("double")
    assert {str(explanation.causes[0].kind) for explanation in explanations} == {"first compile"}


def test_format_1_entry_runs_and_keeps_its_key(project):
    """The executable loads only on a matching machine, but the program digest is portable."""
    cache = Cache(secret="fixture")
    cache.import_bundle(FORMAT_1_BUNDLE)
    (old,) = [cache.show(item.key) for item in cache.ls() if item.kind == "program"]
    code = "result = cached_subfunction(lambda x: x * 2, name='new')(np.ones(3, np.float32))"
    run = project.run(code, CACHEKIT_SECRET="fixture")
    new = cache.show(cache.ls()[0].key)["parts"]
    assert run.result == [2, 2, 2]
    if new["jax"] == old["parts"]["jax"]:
        differing = {name for name in new | old["parts"] if new.get(name) != old["parts"].get(name)}
        assert all(name.startswith(("CPU", "system", "jaxlib binary")) for name in differing)
        assert run.hits == (not differing)
