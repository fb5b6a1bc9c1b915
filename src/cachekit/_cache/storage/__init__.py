"""Local and remote storage of cache entries. This package does not import JAX."""

from cachekit._cache.storage.config import (
    StoreConfig,
    get_default_store_config,
    set_default_store_config,
)
from cachekit._cache.storage.entry import CacheEntry, Description, Header, UnreadableEntryError
from cachekit._cache.storage.inventory import Item
from cachekit._cache.storage.tiers import TieredStore
