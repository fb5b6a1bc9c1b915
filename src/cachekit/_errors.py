"""The exception and the warning that cachekit raises."""


class CachekitError(Exception):
    """An operation of cachekit failed. The message names the cause."""


class CachekitWarning(UserWarning):
    """The result is correct, but splitting a function, or storing or loading an entry, failed."""
