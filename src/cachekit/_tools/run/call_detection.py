"""Detects whether the target of a split is called at all, through any reference.

The wrapper that `split` installs misses calls made while the target's module is imported, and calls
through references taken at that time, such as in a dispatch table.
"""

import contextlib
import inspect
from collections.abc import Iterable
from types import CodeType
from typing import Any

from cachekit import _events
from cachekit._api.split import FunctionName
from cachekit._code_monitor import CodeMonitor


class FirstCallDetector:
    """Emits `SplitTargetCalled` on the first call of each function in `names`."""

    def __init__(self, names: Iterable[str]) -> None:
        self.resolved_targets: set[FunctionName] = set()
        """The targets that have been resolved to a function."""
        self._uncalled_targets = set(map(FunctionName.from_string, names))
        self._short_names = {target.path[-1] for target in self._uncalled_targets}
        self._started_codes: dict[int, CodeType] = {}
        """The executed code objects whose `co_name` is in `_short_names`, by `id`.

        A target can run before it is resolved.
        """
        self._targets_by_code_id: dict[int, tuple[CodeType, set[FunctionName]]] = {}
        self._monitor = CodeMonitor.open(self._on_code_start) if self._uncalled_targets else None

    def on_target_resolved(self, target: FunctionName, fun: Any) -> None:
        self.resolved_targets.add(target)
        with contextlib.suppress(AttributeError, ValueError):
            code = inspect.unwrap(getattr(fun, "__func__", fun)).__code__
            self._targets_by_code_id.setdefault(id(code), (code, set()))[1].add(target)
            if id(code) in self._started_codes:
                self._on_code_start(code)

    def _on_code_start(self, code: CodeType) -> None:
        if code.co_name in self._short_names:
            self._started_codes[id(code)] = code
        if id(code) in self._targets_by_code_id:
            for target in self._targets_by_code_id[id(code)][1] & self._uncalled_targets:
                self._uncalled_targets.discard(target)
                _events.emit(_events.SplitTargetCalled(str(target)))
            if self._monitor and not self._uncalled_targets:
                self._monitor.close()
