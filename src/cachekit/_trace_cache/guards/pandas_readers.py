"""Reads pandas objects by their labels and elements, independently of their block layout."""

from typing import TYPE_CHECKING

import numpy as np

from cachekit._cache.keys import compute_digest
from cachekit._code_origin import is_framework_module
from cachekit._trace_cache.guards.object_state import ObjectState, TypeHandler

if TYPE_CHECKING:
    import pandas as pd

# The readers below cover these attributes, or they are caches.
_IGNORED_ATTRIBUTES = {
    *("_mgr", "_name", "_attrs", "_flags", "_cache"),
    *("plot", "sparse", "str", "dt", "cat"),
}


def _read_dataframe(frame: pd.DataFrame) -> ObjectState:
    columns = (_read_elements(column) for _, column in frame.items())
    return _merge_states([_read_index(frame.columns), _read_index(frame.index), *columns], frame)


def _read_series(series: pd.Series) -> ObjectState:
    return _merge_states(
        [ObjectState(items=[series.name]), _read_index(series.index), _read_elements(series)],
        series,
    )


def _read_index(index: pd.Index) -> ObjectState:
    levels = [_read_elements(index.get_level_values(i)) for i in range(index.nlevels)]
    return _merge_states(
        [ObjectState(repr(getattr(index, "freq", None)), list(index.names)), *levels]
    )


def _read_elements(column: pd.Series | pd.Index) -> ObjectState:
    dtype = column.dtype
    if not isinstance(dtype, np.dtype):
        if not is_framework_module(type(dtype).__module__):
            raise TypeError("The repr of an element of another package's dtype may omit state.")
        # For example timezone-aware dates. Each access creates a new element with a complete repr.
        elements = ObjectState((repr(dtype), compute_digest(ascii(list(column)))))
        if hasattr(dtype, "categories"):
            return _merge_states([elements, _read_index(dtype.categories)])
        return elements
    array = np.ascontiguousarray(column)
    if dtype.hasobject:
        return ObjectState(items=array.tolist())
    return ObjectState((dtype.str, compute_digest(array.view(np.uint8).data)))


def _merge_states(
    states: list[ObjectState], table: pd.DataFrame | pd.Series | None = None
) -> ObjectState:
    if table is not None:
        states.append(ObjectState(items=[*table.attrs, *table.attrs.values()]))
    plain_data = [(state.plain_data, len(state.items)) for state in states]
    return ObjectState(plain_data, [item for state in states for item in state.items])


PANDAS_TYPE_HANDLERS = {
    "pandas.DataFrame": TypeHandler(_read_dataframe, _IGNORED_ATTRIBUTES),
    "pandas.Series": TypeHandler(_read_series, _IGNORED_ATTRIBUTES),
    "pandas.Index": TypeHandler(_read_index, ignored=None),
}
