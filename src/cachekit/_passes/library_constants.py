"""Recognizes the scalars that JAX or a library writes itself, such as the 0.044715 of GELU.

No edit of a program changes them. Hoisting them would only slow its compilation, because XLA
compiles equal kernels once, and kernels that read different slots are not equal. A scalar that is
wrongly recognized stays in the key, so a new value of it compiles again.
"""

import functools
import itertools
from types import CodeType

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from cachekit import _jax
from cachekit._code_origin import find_package_name

# These functions of JAX have no numeric setting. Their constants come from shapes and derivatives.
_FUNCTIONS_WITHOUT_SETTINGS = frozenset({"gelu", "mean", "rsqrt", "sqrt", "square", "std", "var"})


def is_library_constant(scalar: np.ndarray, eqn: JaxprEqn) -> bool:
    """Return whether the operand `scalar` of `eqn` originates outside user code."""
    codes = _jax.list_traceback_code_objects(eqn)
    is_applied_to_data = not all(isinstance(atom, Literal) for atom in eqn.invars)
    for code in itertools.takewhile(_is_library_code, codes):
        is_jax = find_package_name(code.co_filename) is None
        if is_jax and is_applied_to_data and code.co_name in _FUNCTIONS_WITHOUT_SETTINGS:
            return True
        if scalar.dtype.kind in "fc" and any(scalar == x for x in _list_float_literals(code)):
            return True
    return False


def _is_library_code(code: CodeType) -> bool:
    return find_package_name(code.co_filename) != ""


@functools.lru_cache(maxsize=4096)
def _list_float_literals(code: CodeType) -> list[float | complex]:
    """Return the literals of `code`, except whole numbers, which are also common as settings."""
    return [x for x in code.co_consts if type(x) is complex or (type(x) is float and x % 1)]
