"""Encodes and decodes one cache entry. docs/entry-format.md is the specification."""

import dataclasses
import functools
import hashlib
import hmac
import json
import math
import re
import struct
from compression import zstd
from dataclasses import dataclass, field
from typing import Any, BinaryIO, get_origin

FORMAT_VERSION = 1
OPERATION_VARIANT = "operation"
"""The variant of a whole program that is one of JAX's own functions, such as `jnp.sin`."""
KEY_PATTERN = re.compile("[0-9a-f]{64}")
MAX_SECTION_BYTES = {"header": 64 << 10, "description": 64 << 20, "payload": 2 << 30}
MAX_FILE_BYTES = sum(MAX_SECTION_BYTES.values())

_MAGIC = b"cachekit"
# Magic, version, and the sizes of: the header, the description as stored, the description once
# decompressed, and the payload once decompressed.
_PREAMBLE = struct.Struct("<8sIIIIQ")
_DIGEST_BYTES = 32
_EMPTY_SIGNATURE = bytes(_DIGEST_BYTES)
_OPTIONAL_FIELDS = ("notes", "rules")


class UnreadableEntryError(Exception):
    """The data is not a loadable entry."""

    remote_url: str | None = None
    """The URL of the entry, if it came from the remote store."""


class NewerFormatError(UnreadableEntryError):
    """A later release wrote this entry. It is not corrupt, and must not be modified."""


class InaccessibleEntryError(UnreadableEntryError):
    """The file system failed to read the entry, which does not imply corruption."""


class InvalidSignatureError(UnreadableEntryError):
    """The entry is intact, but is not signed with the configured secret."""


@dataclass(frozen=True)
class Header:
    """The metadata for listing and loading an entry. It is small, and is the first section."""

    key: str
    kind: str
    """The type of the payload, such as "program" (a subfunction), "whole" or "trace"."""
    name: str
    variant: str = ""
    shapes: str = ""
    platform: str = ""
    created: float = 0.0
    compile_seconds: float = 0.0
    custom_calls: list[str] = field(default_factory=list)
    reusable: bool = True
    """Whether one launch of the program may serve many calls."""
    rules: str = ""
    """A digest of the lowering rules that produced a subfunction. Optional."""


@dataclass(frozen=True)
class Description:
    """The metadata for explaining a miss."""

    parts: dict[str, str]
    """The named components that the key is a hash of."""
    function: str = ""
    arguments: dict[str, str] = field(default_factory=dict)
    """The type or static value of each argument, by its path."""
    sources: dict[str, str] = field(default_factory=dict)
    """A digest of each source file that the operations came from."""
    outline: list[str] = field(default_factory=list)
    """For each operation, tab-separated: digest, text, location, source line and params digest."""
    notes: dict[str, str] = field(default_factory=dict)
    """Data outside the key, for validating a hit and explaining a miss. Optional."""


def is_trivial_program(variant: str, compile_seconds: float) -> bool:
    """Return whether a whole program is a single JAX operation that compiles quickly.

    A script runs dozens of these, such as `jnp.zeros`.
    """
    return variant == OPERATION_VARIANT and compile_seconds < 1


def encode_entry(
    header: Header, description: Description, payload: bytes, secret: str = ""
) -> bytes:
    header_json = _encode_record(header)
    description_json = _encode_record(description)
    _check_sizes(
        ValueError, header=len(header_json), description=len(description_json), payload=len(payload)
    )
    compressed_description = zstd.compress(description_json)
    sizes = map(len, (header_json, compressed_description, description_json, payload))
    preamble = _PREAMBLE.pack(_MAGIC, FORMAT_VERSION, *sizes)
    body = b"".join([preamble, header_json, compressed_description, zstd.compress(payload)])
    body += _compute_signature(body, secret) if secret else _EMPTY_SIGNATURE
    return body + hashlib.sha256(body).digest()


class CacheEntry:
    """A verified entry. The constructor and each accessor can raise `UnreadableEntryError`."""

    def __init__(self, data: bytes, secret: str = "") -> None:
        self.data = data
        view = memoryview(data)
        # Every format ends with this checksum, so corruption is never mistaken for a newer format.
        if hashlib.sha256(view[:-_DIGEST_BYTES]).digest() != view[-_DIGEST_BYTES:]:
            raise UnreadableEntryError("its checksum does not match")
        header_size, compressed_description_size, self._description_size, self.payload_size = (
            _parse_preamble(data[: _PREAMBLE.size])
        )
        body = view[: -2 * _DIGEST_BYTES]
        signature = view[-2 * _DIGEST_BYTES : -_DIGEST_BYTES]
        if secret and not hmac.compare_digest(signature, _compute_signature(body, secret)):
            raise InvalidSignatureError("it is not signed with this CACHEKIT_SECRET")
        description_offset = _PREAMBLE.size + header_size
        payload_offset = description_offset + compressed_description_size
        self.header = _parse_header(bytes(body[_PREAMBLE.size : description_offset]))
        self._compressed_description = body[description_offset:payload_offset]
        self._compressed_payload = body[payload_offset:]

    @functools.cached_property
    def description(self) -> Description:
        text = _decompress_section(
            self._compressed_description, self._description_size, "description"
        )
        return _parse_record(Description, text)

    def decompress_payload(self) -> bytes:
        return _decompress_section(self._compressed_payload, self.payload_size, "payload")

    def verify_contents(self) -> None:
        _ = self.description, self.decompress_payload()


def read_header(file: BinaryIO) -> Header:
    """Read only the header, for listings. The checksum and the signature are not verified."""
    data = file.read(1024)
    end = _PREAMBLE.size + _parse_preamble(data[: _PREAMBLE.size])[0]
    if end > len(data):
        data += file.read(end - len(data))
    return _parse_header(data[_PREAMBLE.size : end])


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UnreadableEntryError(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB")


def _encode_record(record: Header | Description) -> bytes:
    return json.dumps(vars(record), separators=(",", ":")).encode()


def _compute_signature(body: bytes | memoryview, secret: str) -> bytes:
    return hmac.digest(secret.encode(errors="surrogateescape"), body, "sha256")


def _parse_preamble(preamble: bytes) -> list[int]:
    """Validate `preamble`, and return its four sizes."""
    if len(preamble) < _PREAMBLE.size or not preamble.startswith(_MAGIC):
        raise UnreadableEntryError("it has no valid preamble")
    _, version, *sizes = _PREAMBLE.unpack(preamble)
    if version != FORMAT_VERSION:
        error_type = NewerFormatError if version > FORMAT_VERSION else UnreadableEntryError
        raise error_type(f"it has format {version}, and this release reads format {FORMAT_VERSION}")
    _check_sizes(UnreadableEntryError, header=sizes[0], description=sizes[2], payload=sizes[3])
    return sizes


def _check_sizes(error_type: type[Exception], **sizes: int) -> None:
    for section, size in sizes.items():
        max_size = MAX_SECTION_BYTES[section]
        if size > max_size:
            raise error_type(f"its {section} is over the limit of {max_size:,} bytes")


def _parse_header(text: bytes) -> Header:
    header = _parse_record(Header, text)
    if not KEY_PATTERN.fullmatch(header.key):
        raise UnreadableEntryError("its header has no valid 'key'")
    return header


def _parse_record[T](cls: type[T], text: bytes) -> T:
    """Parse the JSON `text` as `cls`. Unknown fields are ignored, so a release can add fields."""
    try:
        values = json.loads(text.decode())
    except ValueError, RecursionError:
        values = None
    if type(values) is not dict:
        raise UnreadableEntryError(f"its {cls.__name__.lower()} is not a JSON object")
    fields = []
    for name, field_type in _list_field_types(cls):  # type: ignore[arg-type]
        value = values.get(name, field_type() if name in _OPTIONAL_FIELDS else None)
        is_valid = type(value) is field_type and (field_type is str or _is_valid_field_value(value))
        if not is_valid:
            raise UnreadableEntryError(f"its {cls.__name__.lower()} has no valid {name!r}")
        fields.append(value)
    return cls(*fields)


@functools.cache
def _list_field_types(cls: Any) -> list[tuple[str, Any]]:
    return [(item.name, get_origin(item.type) or item.type) for item in dataclasses.fields(cls)]


def _is_valid_field_value(value: Any) -> bool:
    if isinstance(value, float | bool):
        return 0 <= value < math.inf
    return set(map(type, value.values() if isinstance(value, dict) else value)) <= {str}


def _decompress_section(data: memoryview, size: int, section: str) -> bytes:
    decompressor = zstd.ZstdDecompressor()
    try:
        result = decompressor.decompress(data, max_length=size + 1)
    except zstd.ZstdError:
        raise UnreadableEntryError(f"its {section} cannot be decompressed") from None
    if len(result) != size or not decompressor.eof:
        raise UnreadableEntryError(f"its {section} is not of the stated size")
    return result
