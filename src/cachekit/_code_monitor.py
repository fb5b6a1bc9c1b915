"""Owns the tool ids of `sys.monitoring`, which does not affect trace functions or profilers."""

import atexit
from collections.abc import Callable, Iterable, Mapping
from sys import monitoring
from types import CodeType

# Debuggers, coverage and profilers use ids 0 to 2. The guards prefer id 3, and the detection of
# split targets prefers id 5. Both fall back to id 4.
GUARD_TOOL_IDS = (3, 4)
_SPLIT_TOOL_IDS = (5, 4)

type MonitoringCallback = Callable[..., object]


class CodeMonitor:
    """Holds one tool id until it is closed."""

    def __init__(self, tool_id: int, on_start: MonitoringCallback) -> None:
        self._tool_id: int | None = tool_id
        self.monitored_code: dict[int, CodeType] = {}
        """The code objects that have local events, by id."""
        monitoring.use_tool_id(tool_id, "cachekit")
        monitoring.register_callback(tool_id, monitoring.events.PY_START, on_start)
        monitoring.set_events(tool_id, monitoring.events.PY_START)

    @classmethod
    def acquire(cls, tool_ids: Iterable[int], on_start: MonitoringCallback) -> CodeMonitor | None:
        """Send `PY_START` events to `on_start`. Return `None` if none of `tool_ids` is free."""
        for tool_id in tool_ids:
            if monitoring.get_tool(tool_id) is None:
                return cls(tool_id, on_start)
        return None

    @classmethod
    def open(cls, on_first_start: Callable[[CodeType], None]) -> CodeMonitor | None:
        """Call `on_first_start` once for each code object. Return `None` if no tool id is free."""

        def on_start(code: CodeType, _offset: int) -> object:
            on_first_start(code)
            return monitoring.DISABLE

        if monitor := cls.acquire(_SPLIT_TOOL_IDS, on_start):
            atexit.register(monitor.close)  # Code still starts after module globals are cleared.
        return monitor

    def monitor_code(self, code: CodeType, callbacks: Mapping[int, MonitoringCallback]) -> None:
        """Enable the events in `callbacks` for `code`. All code shares one callback per event."""
        assert self._tool_id is not None
        self.monitored_code[id(code)] = code
        for event, callback in callbacks.items():
            monitoring.register_callback(self._tool_id, event, callback)
        monitoring.set_local_events(self._tool_id, code, sum(callbacks))

    def close(self) -> None:
        tool_id = self._tool_id
        self._tool_id = None
        if tool_id is not None:
            for code in self.monitored_code.values():
                monitoring.set_local_events(tool_id, code, 0)
            monitoring.free_tool_id(tool_id)  # This also clears its global events and callbacks.
