"""Explains a retrace or a recompile in terms of the user's arguments and source code."""

from cachekit._cache.diagnostics.causes import (
    Cause,
    diff_arguments,
    make_unknown_cause,
    summarize_causes,
)
from cachekit._cache.diagnostics.misses import Explanation
