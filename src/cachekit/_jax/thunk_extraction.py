"""Extracts the thunks of a CUDA executable, so that XLA can link them into another program.

XLA runs a GPU program as a sequence of thunks. jaxlib can extract them, and XLA splices them in
wherever a module has the custom call `LINK_TARGET`. JAX's own API for this is `jax.executor`
(`jax.experimental.thunky` in 0.12.1), which compiles the inner program each time and cannot take a
cached one. This module therefore calls the jaxlib functions that underlie both.
"""

import re
from collections.abc import Iterator

from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context

from cachekit._jax.private_api import find_symbol

LINK_TARGET = "thunky.inline_module"

MISSING_FOR_LINKING: list[str] = []
"""If not empty, a subfunction on a GPU is inlined."""

_THUNKY_MODULE_NAME = "jaxlib.thunky.python.thunky"
_register_dialect = find_symbol(f"{_THUNKY_MODULE_NAME}.register_dialect", MISSING_FOR_LINKING)
_jax_executable_to_mlir = find_symbol(
    f"{_THUNKY_MODULE_NAME}.jax_executable_to_mlir", MISSING_FOR_LINKING
)
_mlir_module_to_gpu_executable_proto = find_symbol(
    f"{_THUNKY_MODULE_NAME}.mlir_module_to_gpu_executable_proto", MISSING_FOR_LINKING
)


def extract_thunks(executable: bytes) -> tuple[list[int], list[bytes], bytes]:
    """Return the buffer sizes in bytes, constants and thunks of the serialized `executable`."""
    try:
        with make_ir_context() as context:
            _register_dialect(context)
            module = _jax_executable_to_mlir(executable, context)
            thunks = _mlir_module_to_gpu_executable_proto(module)
            main = module.body.operations[0].operation
            buffers = main.regions[0].blocks[0].arguments
            sizes = [int(re.findall(r"\d+", str(buffer.type))[0]) for buffer in buffers]
            return sizes, list(_iter_constants(main)), thunks
    except (AttributeError, TypeError) as error:
        raise RuntimeError(f"this jaxlib has an incompatible thunky API: {error}") from error


def _iter_constants(operation: ir.Operation) -> Iterator[bytes]:
    """Yield the constants in the order of the module's text, which linking expects."""
    if operation.name == "thunky.constant":
        yield ir.StringAttr(operation.attributes["value"]).value_bytes
    for block in (block for region in operation.regions for block in region):
        for child in block:
            yield from _iter_constants(child.operation)
