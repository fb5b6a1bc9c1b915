"""Builds a program's *outline*: its operations and their source lines, for miss diagnostics."""

import contextlib
import functools
import linecache
import os
import re
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from cachekit import _files, _jax
from cachekit._cache.diagnostics.argument_trees import format_aval, format_static_value
from cachekit._cache.keys import compute_digest
from cachekit._cache.keys.program import JaxprHasher
from cachekit._jax.constant_passing import CONST_ARG_NAME, constant_p

_MAX_OPERATIONS = 100_000
_DISPLAYED_PARAMS = ("y", "length", "axes")


def make_outline(jaxpr: Jaxpr) -> tuple[list[str], dict[str, str]]:
    """Return the `outline` and `sources` fields of the `Description` of `jaxpr`."""
    builder = _OutlineBuilder()
    builder.visit_jaxpr(jaxpr, None)
    inputs = ", ".join(map(format_aval, jaxpr.in_avals[count_const_args(jaxpr) :]))
    builder.add_row(inputs, f"operands ({inputs[:200]})", None, inputs)
    sources = {}
    for file in builder.source_files:
        with contextlib.suppress(OSError):
            sources[os.path.basename(file)] = compute_digest(_files.read_bytes(file))[:12]
    return builder.rows[:_MAX_OPERATIONS], sources


def count_const_args(jaxpr: Jaxpr) -> int:
    """Count the leading inputs of `jaxpr` that are hoisted constants."""
    names = _jax.get_argument_names(jaxpr)
    return next((index for index, name in enumerate(names) if name != CONST_ARG_NAME), len(names))


class _OutlineHasher(JaxprHasher):
    def _describe_operation(self, eqn: JaxprEqn) -> str:
        """Describe a subfunction call by its title, because the callee has its own outline."""
        is_call = _jax.get_primitive_name(eqn) == "cachekit_call"
        return eqn.params["info"].label.title if is_call else super()._describe_operation(eqn)


class _OutlineBuilder:
    """Builds the rows in post-order: the body of a loop or a call precedes the operation itself."""

    def __init__(self) -> None:
        self.rows: list[str] = []
        self.source_files: set[str] = set()
        self._hasher = _OutlineHasher(lenient=True)
        self._visited: set[int] = set()
        self._hoisted_variables: set[Var] = set()
        self._format_aval = functools.cache(format_aval)

    def add_row(self, hash_input: str, text: str, frame: Any, params_hash_input: str) -> None:
        location = source_line = ""
        if frame:
            self.source_files.add(frame.file_name)
            location = f"{os.path.basename(frame.file_name)}:{frame.start_line}"
            source_line = linecache.getline(frame.file_name, frame.start_line).strip()[:100]
        # Without variable names, this digest is independent of which values the operation reads.
        params_digest = compute_digest(re.sub(r"%\d+", "", params_hash_input))[:6]
        fields = compute_digest(hash_input)[:12], text, location, source_line, params_digest
        self.rows.append("\t".join(field.replace("\t", " ") for field in fields))

    def visit_jaxpr(self, jaxpr: Jaxpr, caller_frame: Any) -> None:
        if id(jaxpr) in self._visited:
            return
        self._visited.add(id(jaxpr))
        const_args = set(jaxpr.invars[: count_const_args(jaxpr)])
        hash_inputs = self._hasher.list_jaxpr_lines(jaxpr)[1:-1]
        for eqn, hash_input in zip(jaxpr.eqns, hash_inputs, strict=True):
            if eqn.primitive is constant_p:  # Its value is not part of the program.
                self._hoisted_variables.add(eqn.outvars[0])
                continue
            frame = _jax.find_user_frame(eqn) or caller_frame
            name = eqn.primitive.name
            previous_row_count = len(self.rows)
            if name == "jit" and _jax.is_jax_library_jaxpr(eqn.params["jaxpr"]):
                name = eqn.params["name"]  # To the user, `jnp.where` is one operation.
            elif name == "cachekit_call":
                name = eqn.params["info"].label.display_name
            else:
                for sub_jaxpr in _jax.jaxprs_in_params(eqn.params):
                    self.visit_jaxpr(sub_jaxpr, frame)
            options = [
                f"{key}={value}" for key, value in eqn.params.items() if key in _DISPLAYED_PARAMS
            ]
            operands = [
                atom for atom in eqn.invars if isinstance(atom, Literal) or atom not in const_args
            ]
            text = f"{name}({', '.join([*map(self._format_operand, operands), *options])[:120]})"
            # The body of a loop or a call has its own rows, so the params digest excludes it.
            has_body = len(self.rows) > previous_row_count or len(operands) < len(eqn.invars)
            self.add_row(hash_input, text, frame, text if has_body else hash_input)

    def _format_operand(self, atom: Literal | Var) -> str:
        if not isinstance(atom, Literal):
            suffix = " constant" if atom in self._hoisted_variables else ""
            return self._format_aval(atom.aval) + suffix
        value = _jax.to_numpy(atom.val)
        return format_static_value(value) if value.ndim else str(value)
