"""The call primitive. Importing this package registers its rules."""

from cachekit import _jax
from cachekit._primitive import rules

try:
    if not _jax.MISSING_SYMBOLS:
        rules.register_rules()
except Exception as error:  # JAX's rule registries have changed.
    _jax.MISSING_SYMBOLS.append(f"registry for the rules of a call primitive ({error!r})")
