"""Inspects the thunks of a compiled CUDA program, which are a serialized `GpuExecutableProto`.

jaxlib has no Python classes for that message, so its fields are read by their numbers in XLA's
`gpu_executable.proto`, `thunk.proto` and `kernel_spec.proto`.
"""

from collections.abc import Iterator

_EXECUTABLE_THUNKS_FIELD = 13
_THUNK_INFO_FIELD = 1
_CUSTOM_KERNEL_FIELD = 36
# The thunk types that are self-contained, by field number in `ThunkProto`.
_SELF_CONTAINED_THUNKS = {
    3: "copy",
    8: "kernel",
    9: "gemm",
    11: "triangular solve",
    13: "device-to-device copy",
    19: "memzero",
    22: "cuBLASLt matmul",
    27: "FFT",
    28: "memset",
    30: "custom call",
    58: "async done",
}
# For each thunk type that contains thunks, the paths of field numbers that lead to them.
_NESTED_THUNK_PATHS: dict[int, list[tuple[int, ...]]] = {
    2: [(1,)],
    6: [(2, 1)],
    7: [(2, 1), (3, 1)],
    57: [(3, 1)],
}
# The paths from a custom kernel's thunk, through its `KernelLoaderSpecProto`.
_KERNEL_NAME_PATH = 3, 2, 4
_KERNEL_CODE_PATHS = {"PTX": (3, 2, 1, 1), "CUBIN": (3, 2, 2, 1)}


def find_unlinkable_thunk(executable: bytes) -> str | None:
    """Describe the first thunk of `executable` that is not known to work in another program."""
    thunks = list(_select_fields(memoryview(executable), (_EXECUTABLE_THUNKS_FIELD,)))
    for thunk in thunks:
        for field_number, body in _iter_fields(thunk):
            if field_number in _NESTED_THUNK_PATHS:
                for path in _NESTED_THUNK_PATHS[field_number]:
                    thunks += _select_fields(body, path)
            elif field_number == _CUSTOM_KERNEL_FIELD:
                if name := _find_external_kernel(body):
                    return f"the kernel {name!r}, whose code is in XLA's own library"
            elif field_number != _THUNK_INFO_FIELD and field_number not in _SELF_CONTAINED_THUNKS:
                return f"a thunk that is not known to be linkable (ThunkProto field {field_number})"
    return None


def _find_external_kernel(thunk: memoryview) -> str | None:
    """Return the name of the kernel that `thunk` launches, unless `thunk` holds its code.

    An external kernel's thunk refers to a symbol of the process, or has another kernel's code.
    """
    name = b"".join(_select_fields(thunk, _KERNEL_NAME_PATH))
    code = b"".join(
        chunk for path in _KERNEL_CODE_PATHS.values() for chunk in _select_fields(thunk, path)
    )
    if name and name in code:
        return None
    return name.decode(errors="replace") or "unnamed"


def _select_fields(message: memoryview, path: tuple[int, ...]) -> Iterator[memoryview]:
    for number, value in _iter_fields(message):
        if number == path[0]:
            yield from _select_fields(value, path[1:]) if path[1:] else [value]


def _iter_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the number and the bytes of each length-delimited field of a protobuf message."""
    offset = 0
    while offset < len(message):
        tag, offset = _read_varint(message, offset)
        number, wire_type = divmod(tag, 8)
        if wire_type in (1, 5):
            offset += 8 if wire_type == 1 else 4
            continue
        value, offset = _read_varint(message, offset)
        if wire_type == 2:
            yield number, message[offset : offset + value]
            offset += value


def _read_varint(message: memoryview, offset: int) -> tuple[int, int]:
    """Return the value at `offset`, and the offset after it."""
    value = shift = 0
    while (byte := message[offset]) & 0x80:
        value |= (byte & 0x7F) << shift
        shift += 7
        offset += 1
    return value | byte << shift, offset + 1
