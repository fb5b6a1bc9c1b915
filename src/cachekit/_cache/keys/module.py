"""Digests of a lowered module, which ignore its locations and the names of its functions.

`_replace_symbols` removes the names. What replaces them is fixed by the keys of stored entries: an
index for a subfunction or a stub, and the digest of the callee for a whole program.
"""

import re
from collections.abc import Callable

from jax.extend.mlir import ir

from cachekit._cache.keys import compute_digest

_SYMBOL = r'(@"[^"]*"|@[\w$.]+)'
_FUNCTION_PATTERN = re.compile(rf"func\.func \w+ {_SYMBOL}")
_TOP_LEVEL_FUNCTION_PATTERN = re.compile(rf"(?<=\n  ){_FUNCTION_PATTERN.pattern}")
# String literals match first, so that their contents are never parsed as symbols.
_SYMBOL_USE_PATTERN = re.compile(
    rf'"[^"\\]*(?:\\.[^"\\]*)*"|(?:(custom_call|(?<![\w.])(?:func\.)?call) )?{_SYMBOL}'
)
_RESULT_INFO_PATTERN = re.compile(r'jax\.result_info = "[^"]*"')
_SINGLE_DEVICE_SHARDING_PATTERN = r"sdy\.sharding = #sdy\.sharding<@empty_mesh, \[[{}, ]*\]>"
_SHARDING_ATTRIBUTE_PATTERN = re.compile(
    rf" \{{{_SINGLE_DEVICE_SHARDING_PATTERN}\}}"
    rf"|{_SINGLE_DEVICE_SHARDING_PATTERN}, "
    rf"|, {_SINGLE_DEVICE_SHARDING_PATTERN}"
)


def format_module(module: ir.Module | ir.Operation, *, elide_constants: bool = False) -> str:
    """Return the text of `module` without locations. `elide_constants` omits large constants."""
    limit = 64 if elide_constants else None
    return str(module.operation.get_asm(enable_debug_info=False, large_elements_limit=limit))


def strip_single_device_shardings(text: str) -> str:
    """Return the `text` of a single-device module as if no argument were committed.

    With one device there is nothing to partition, so XLA generates the same code from both.
    """
    text = re.sub(r"(?m)^  sdy\.mesh @empty_mesh = <\[\]>.*\n", "", text, count=1)
    signature_pattern = r"(?m)^  func\.func public @main.*"
    return re.sub(
        signature_pattern,
        lambda match: _SHARDING_ATTRIBUTE_PATTERN.sub("", match[0]),
        text,
        count=1,
    )


def _replace_symbols(text: str, get_replacement: Callable[[str, str | None], str | None]) -> str:
    """Replace each use of a symbol in `text`, unless `get_replacement` returns `None`.

    It receives the symbol, and the call operation that precedes it, if any. Both are replaced.
    """
    return _SYMBOL_USE_PATTERN.sub(
        lambda match: (match[2] and get_replacement(match[2], match[1])) or match[0], text
    )


def compute_module_digest(text: str) -> str:
    """Hash a module's `text`, with each function renamed to its index."""
    indices = {name: index for index, name in enumerate(_FUNCTION_PATTERN.findall(text))}

    def get_replacement(symbol: str, operation: str | None) -> str | None:
        if operation == "custom_call" or symbol not in indices:
            return None
        return f"{operation} @{indices[symbol]}" if operation else f"@{indices[symbol]}"

    return compute_digest(_replace_symbols(text, get_replacement))


def compute_call_graph_digest(text: str) -> str:
    """Hash a module's `text`, ignoring function names and whether calls share a function.

    A call is replaced by the digest of its callee's body. Every function that no call reaches, such
    as the body of a composite, is appended under its name. The digest therefore covers every
    function, however it is referenced.
    """
    text = _RESULT_INFO_PATTERN.sub("", text)
    preamble, *names_and_bodies = _TOP_LEVEL_FUNCTION_PATTERN.split(text)
    bodies = dict(zip(names_and_bodies[::2], names_and_bodies[1::2], strict=True))
    digests: dict[str, str] = {}
    referenced_names = {"@main"}

    def get_replacement(symbol: str, operation: str | None) -> str | None:
        if operation in ("call", "func.call") and symbol in bodies:
            return hash_function(symbol)
        referenced_names.add(symbol)
        return None

    def hash_function(name: str) -> str:
        if name not in digests:
            digests[name] = name  # Terminates recursive calls.
            # The last body includes the closing brace of the module.
            body = bodies[name].rstrip().removesuffix("\n}").rstrip()
            digests[name] = compute_digest(_replace_symbols(body, get_replacement))
        return digests[name]

    lines = [preamble + hash_function("@main")]
    uncalled_names = [name for name in bodies if name not in digests]
    for name in uncalled_names:
        hash_function(name)
    lines += (
        f"{name} {digests[name]}"
        for name in bodies
        if name != "@main" and (name in uncalled_names or name in referenced_names)
    )
    return compute_digest("\n".join(lines))
