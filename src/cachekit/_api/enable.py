"""Defines `enable`, which caches every program that JAX compiles. It does not import JAX."""

import contextlib
import importlib
from typing import Self

from cachekit import _settings
from cachekit._api.import_hooks import register_import_hook
from cachekit._options import Options, enable_layers, remove_enable_layer
from cachekit._settings import ConstantsMode


class EnableHandle:
    """The result of `enable`. As a context manager, it calls `undo` on exit."""

    def __init__(self, options: Options) -> None:
        self._undo_stack = contextlib.ExitStack()
        self._undo_stack.callback(register_import_hook("jax", _install_hooks))
        enable_layers.append(options)
        self._undo_stack.callback(remove_enable_layer, options)

    def undo(self) -> None:
        """Stop caching new programs. Programs that are already compiled or loaded stay in use."""
        self._undo_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return "<cachekit stores whole programs>"


def _install_hooks(_module: object) -> None:
    importlib.import_module("cachekit._dispatch.hooks").install_hooks()


def enable(*, constants: ConstantsMode | None = None, exact: bool = True) -> EnableHandle:
    """Store every program that JAX compiles from now on, as `cachekit run --exact` does.

    Args:
        constants: "dynamic" hoists floating-point numbers and closed-over arrays into program
            parameters, so that new values compile nothing. It applies to subfunctions too. The
            default is `CACHEKIT_CONSTANTS`, else "static".
        exact: With `False`, large programs are split and their constants are hoisted, as under
            `cachekit run`. Results can then differ from plain JAX's in rounding.

    Returns:
        A handle whose `undo()` stops the caching. A `with` block calls `undo()` on exit.

    Raises:
        ValueError: If `constants` is not a valid choice.
    """
    _settings.CONSTANTS.check_choice(constants)
    return EnableHandle(Options(constants=constants, exact=bool(exact)))
