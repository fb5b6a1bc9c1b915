"""Lets IPython's `%autoreload` update a decorated function, as it does a plain one."""

import sys
from typing import Any


def register_update_rule(cls: type) -> None:
    """Register a rule that updates instances of `cls`, if the extension is loaded.

    A reload decorates the new function before it updates the old one. It is therefore early enough
    to call this from `cls.__init__`.
    """
    autoreload: Any = sys.modules.get("IPython.extensions.autoreload")
    rules = getattr(autoreload, "UPDATE_RULES", None)
    if rules is not None and not any(update is _update_subfunction for _, update in rules):
        rules.append(
            (lambda old, new: isinstance(old, cls) and isinstance(new, cls), _update_subfunction)
        )


def _update_subfunction(old: Any, new: Any) -> None:
    """Reinitialize `old` in place with the function and the options of `new`."""
    old.__init__(*new._get_init_args())
