"""Cache entries: their keys, their storage, and the diagnostics of a miss."""

from cachekit import _migrations


def __getattr__(name: str) -> object:
    """Resolve `Cache` for old pickles, which refer to a module that had this package's name."""
    return _migrations.resolve_moved_name(__name__, name)
