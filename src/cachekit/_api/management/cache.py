"""Defines `Cache`, the public handle on a store, with the operations of the command line."""

import contextlib
import dataclasses
import datetime
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachekit import _settings, _units
from cachekit._cache.diagnostics import Explanation
from cachekit._cache.diagnostics.misses import compare_entries, explain_miss
from cachekit._cache.storage import TieredStore, bundle, eviction, integrity, inventory, statistics
from cachekit._cache.storage.config import (
    StoreConfig,
    find_jax_cache_directory,
    set_default_store_config,
)
from cachekit._cache.storage.directory import CacheDirectory
from cachekit._cache.storage.entry import (
    CacheEntry,
    InaccessibleEntryError,
    InvalidSignatureError,
    UnreadableEntryError,
)
from cachekit._cache.storage.inventory import Item
from cachekit._cache.storage.statistics import Stats
from cachekit._errors import CachekitError

PathLike = str | os.PathLike[str]

_EXPLAINABLE_KINDS = "program", "whole", "trace"
# The number of earlier entries that `explain` compares an entry with.
_MAX_COMPARED_ENTRIES = 32


@dataclass(frozen=True)
class VerificationFailure:
    """An entry that failed `Cache.verify`."""

    entry: Item
    reason: str
    fixed: bool
    """Whether the entry was deleted or renamed."""

    def __str__(self) -> str:
        outcome = " (removed from use)" if self.fixed else ""
        return _units.escape_unprintable(f"{self.entry}: {self.reason}{outcome}")


@dataclass(frozen=True)
class ImportResult:
    """The result of `Cache.import_bundle`."""

    imported: int
    fit_this_machine: int
    """The number of imported entries whose keys match this machine."""
    refused: dict[str, str]
    """The reason for each rejected member of the bundle, by member name."""
    evicted: int = 0
    """The number of entries that the size limit evicted on import. `imported` excludes them."""

    def __str__(self) -> str:
        summary = f"Entries imported: {self.imported}. {self.fit_this_machine} fit this machine."
        if self.evicted:
            summary += f" {self.evicted} more were evicted to meet {_settings.MAX_SIZE.variable}."
        rejections = (
            _units.escape_unprintable(f"Refused {name}: {reason}.")
            for name, reason in self.refused.items()
        )
        return "\n".join([summary, *rejections])


class Cache:
    """A directory of compiled programs, with an optional remote. The constructor does no I/O.

    An argument that is `None` is read from its environment variable, such as `CACHEKIT_MAX_SIZE`,
    when the cache is used. docs/settings.md lists the variables and their defaults.

    Args:
        directory: The local directory that holds the entries.
        max_size: The size above which the least recently used entries are evicted, in bytes or as
            a string such as "5GiB". 0 means no limit.
        read_only: Whether to write nothing.
        secret: The key that signs entries. Entries that are not signed with it are rejected.
        allow_world_writable: Whether to use the directory even if every user can write to it.
        remote: The fsspec URL of a shared store, which is queried after a local miss.
        remote_read_only: Whether to upload nothing to `remote`.
        remote_timeout: The timeout of each request to `remote`, in seconds or as a string.
    """

    def __init__(
        self,
        directory: PathLike | None = None,
        *,
        max_size: int | str | None = None,
        read_only: bool | None = None,
        secret: str | None = None,
        allow_world_writable: bool | None = None,
        remote: str | None = None,
        remote_read_only: bool | None = None,
        remote_timeout: float | str | None = None,
    ) -> None:
        self._options = StoreConfig.from_arguments(
            directory,
            max_size=max_size,
            read_only=read_only,
            secret=secret,
            allow_world_writable=allow_world_writable,
            remote=remote,
            remote_read_only=remote_read_only,
            remote_timeout=remote_timeout,
        )

    @property
    def directory(self) -> Path:
        """The local directory that holds the entries."""
        return self._options.directory

    def __repr__(self) -> str:
        return f"Cache({str(self.directory)!r})"

    def info(self, *, self_test: bool = False) -> dict[str, Any]:
        """Describe the installation and the settings. This imports JAX.

        Args:
            self_test: Whether to run the self-test again, instead of using its stored result.

        Returns:
            The versions, each setting with its source, and the active boundary.
        """
        from cachekit._api.management.info import collect_info

        return collect_info(self._options, self_test)

    def ls(self, name: str | None = None, *, include_jax: bool = True) -> list[Item]:
        """List the entries.

        Args:
            name: List only the entries of the function with this name.
            include_jax: Whether to include the entries of JAX's own cache.

        Returns:
            The entries, most recently used first.
        """
        items = [
            item
            for path in self._list_cachekit_directories()
            for item in inventory.list_cachekit_entries(path)
        ]
        if include_jax:
            items += [
                item
                for path in self._list_jax_directories()
                for item in inventory.list_jax_entries(path)
            ]
        items = [item for item in items if name in (None, item.name)]
        return sorted(items, key=lambda item: -item.last_used)

    def show(self, key: str) -> dict[str, Any]:
        """Describe one entry.

        Args:
            key: The entry's key, or a unique prefix of it.

        Returns:
            The fields that `ls` gives, and the custom calls, arguments and key components. An entry
            of JAX's own cache, or one in a newer format, has only the fields of `ls`.

        Raises:
            CachekitError: If `key` does not match exactly one entry, or that entry is unreadable.
        """
        item = self._resolve_key_prefix(key)
        if item.kind in ("jax", "newer"):
            return dataclasses.asdict(item)
        entry = self._read_entry(item)
        return dataclasses.asdict(item) | {
            "custom_calls": entry.header.custom_calls,
            "arguments": entry.description.arguments,
            "parts": entry.description.parts,
        }

    def stats(self, *, zero: bool = False) -> Stats:
        """Read the statistics.

        Args:
            zero: Whether to reset the counters after reading them.

        Returns:
            The hit and miss counters, and the number and size of the entries.

        Raises:
            CachekitError: If `zero` is set and the cache is not writable.
        """
        if zero:
            self._check_writable()
        directory = CacheDirectory(self._list_cachekit_directories()[-1])
        totals = statistics.read_totals(directory)
        items = self.ls()
        if zero and not statistics.reset_statistics(directory):
            raise CachekitError(f"Cannot write to {directory.path}.")
        hit_count, seconds_saved = totals.pop("hit", (0, 0.0))
        whole_hit_count, _ = totals.pop("whole hit", (0, 0.0))
        whole_miss_count, _ = totals.pop("whole miss", (0, 0.0))
        misses_by_reason = {
            label.removeprefix("miss "): int(count) for label, (count, _) in totals.items()
        }
        jax_sizes = [item.size for item in items if item.kind == "jax"]
        whole_sizes = [item.size for item in items if item.kind == "whole"]
        other_sizes = [item.size for item in items if item.kind not in ("jax", "whole")]
        return Stats(
            hits=int(hit_count),
            misses=sum(misses_by_reason.values()),
            misses_by_reason=misses_by_reason,
            seconds_saved=seconds_saved,
            seconds_compiling=sum(seconds for _, seconds in totals.values()),
            entries=len(other_sizes),
            size=sum(other_sizes),
            jax_entries=len(jax_sizes),
            jax_size=sum(jax_sizes),
            whole_hits=int(whole_hit_count),
            whole_misses=int(whole_miss_count),
            whole_entries=len(whole_sizes),
            whole_size=sum(whole_sizes),
        )

    def prune(
        self,
        *,
        max_size: int | str | None = None,
        older_than: float | str | datetime.timedelta | None = None,
        dry_run: bool = False,
        include_jax: bool = False,
    ) -> list[Item]:
        """Delete the expired entries, and then the least recently used, down to `max_size`.

        Args:
            max_size: The size to keep, in bytes or as a string such as "5GiB". The default is the
                cache's `max_size`.
            older_than: The time since its last use after which an entry is expired, in seconds or
                as a string such as "30d". By default, no entry is expired.
            dry_run: Whether to only return the entries, without deleting them.
            include_jax: Whether to include the entries of JAX's own cache.

        Returns:
            The deleted entries.

        Raises:
            CachekitError: If the cache is read-only, or an entry cannot be deleted.
        """
        if max_size is None:
            size_limit = self._options["max_size"]
        else:
            size_limit = _units.parse_size(max_size, "max_size")
        if older_than is None:
            max_age = float("inf")
        else:
            max_age = _units.parse_duration(older_than, "older_than")
        items = self._list_deletable_items(None, include_jax)
        cutoff_time = time.time() - max_age
        selected_items = [item for item in items if item.last_used < cutoff_time]
        if size_limit is not None:
            unexpired_items = (item for item in items if item.last_used >= cutoff_time)
            selected_items += eviction.select_lru_entries(unexpired_items, size_limit)
        return selected_items if dry_run else self._delete_items(selected_items)

    def clean(
        self, name: str | None = None, *, dry_run: bool = False, include_jax: bool = False
    ) -> list[Item]:
        """Delete all entries, or those of one function.

        Args:
            name: Delete only the entries of the function with this name.
            dry_run: Whether to only return the entries, without deleting them.
            include_jax: Whether to include the entries of JAX's own cache.

        Returns:
            The deleted entries.

        Raises:
            CachekitError: If the cache is read-only, or an entry cannot be deleted.
        """
        items = self._list_deletable_items(name, include_jax)
        return items if dry_run else self._delete_items(items, include_quarantined=name is None)

    def verify(
        self, *, fix: bool = False, load: bool = False, include_jax: bool = False
    ) -> list[VerificationFailure]:
        """Check the integrity of each entry.

        An intact entry that is not signed with this cache's secret is neither reported nor changed.

        Args:
            fix: Whether to delete corrupt entries, and rename those that do not load to
                `KEY.entry.aside`.
            load: Whether to also load each entry that matches this machine, in a subprocess.
            include_jax: Whether to include the entries of JAX's own cache.

        Returns:
            One failure for each entry that is corrupt or does not load.

        Raises:
            CachekitError: If `fix` is set and the cache is read-only, or if `load` is set and the
                directory is untrusted or the subprocess does not start.
        """
        return self._verify_entries(fix=fix, load=load, include_jax=include_jax)[0]

    def _verify_entries(
        self, *, fix: bool, load: bool, include_jax: bool
    ) -> tuple[list[VerificationFailure], int]:
        """Return the failures, and the number of entries that are not signed with the secret."""
        if fix:
            self._check_writable()
        failures = []
        intact_items = []
        unsigned_count = 0
        for item in self.ls(include_jax=include_jax):
            error = integrity.find_corruption_error(item, self._options["secret"])
            if isinstance(error, InvalidSignatureError):
                unsigned_count += 1
            elif error:
                is_fixed = (
                    fix
                    and not isinstance(error, InaccessibleEntryError)
                    and inventory.delete_entry(item)
                )
                failures.append(VerificationFailure(item, str(error), is_fixed))
            elif item.kind in ("program", "whole"):
                intact_items.append(item)
        if load:
            from cachekit._api.management import load_check

            if untrusted_reason := TieredStore(self._options).untrusted_reason:
                raise CachekitError(untrusted_reason)
            for item, reason in load_check.iter_load_failures(intact_items):
                if fix:
                    with contextlib.suppress(OSError):
                        os.replace(item.path, f"{item.path}.aside")
                failures.append(VerificationFailure(item, reason, not os.path.exists(item.path)))
        return failures, unsigned_count

    def export_bundle(self, path: PathLike, *names: str) -> list[Item]:
        """Write entries to a zip file.

        Args:
            path: The file to write.
            *names: The functions whose entries to export. The default is all entries.

        Returns:
            The exported entries.

        Raises:
            CachekitError: If one of `names` has no entry, or an entry is unreadable.
        """
        items = [item for item in self.ls(include_jax=False) if item.kind != "newer"]
        if missing_names := set(names) - {item.name for item in items}:
            raise CachekitError(f"{self.directory} has no entry of {min(missing_names)!r}.")
        items = [item for item in items if not names or item.name in names]
        bundle.write_bundle(Path(path), map(self._read_entry, items))
        return items

    def import_bundle(self, path: PathLike) -> ImportResult:
        """Add the entries of a bundle. This imports JAX, to count those that match this machine.

        Args:
            path: A file that `export_bundle` wrote.

        Returns:
            The number of imported entries, and the reason for each rejected one.

        Raises:
            CachekitError: If the cache is not writable, or the bundle cannot be read.
        """
        from cachekit._cache.keys.machine import matches_current_machine

        store = TieredStore(self._options)
        if not store.is_writable:
            raise CachekitError(
                store.untrusted_reason or f"{self.directory} is set to be read-only."
            )
        components_by_key = {}
        rejection_reasons = {}
        for member_name, entry in bundle.read_bundle(Path(path), store.secret):
            if isinstance(entry, str):
                rejection_reasons[member_name] = entry
                continue
            try:
                with store.acquire_lock(entry.header.key):
                    store.write_local(entry.header, entry.data)
            except OSError as error:
                raise CachekitError(
                    f"Cannot write to {self.directory}: {error.strerror}."
                ) from None
            components_by_key[entry.header.key] = entry.description.parts

        def matches_machine(key: str) -> bool:
            """Check the machine of `key`, or of its root trace if `key` is a transform."""
            for _ in components_by_key:  # No chain of parents is longer than the bundle.
                if "parent" not in components_by_key.get(key, {}):
                    break
                key = components_by_key[key]["parent"].split(" ")[0]
            return key in components_by_key and matches_current_machine(components_by_key[key])

        stored_keys = list(filter(store.local.has_entry, components_by_key))
        return ImportResult(
            imported=len(stored_keys),
            fit_this_machine=sum(map(matches_machine, stored_keys)),
            refused=rejection_reasons,
            evicted=len(components_by_key) - len(stored_keys),
        )

    def explain(self, name: str | None = None, other: str | None = None) -> list[Explanation]:
        """Explain the cache misses that created entries.

        Args:
            name: A function name or a key prefix. The default is all entries, apart from tiny whole
                programs.
            other: A second key prefix. The result then says how it differs from the key `name`.

        Returns:
            The explanations, newest first.

        Raises:
            CachekitError: If `name` or `other` matches no entry, or is an ambiguous key prefix.
        """
        if name is not None and other is not None:
            first_entry = self._read_entry(self._resolve_key_prefix(name))
            second_entry = self._read_entry(self._resolve_key_prefix(other))
            return [compare_entries(first_entry, second_entry)]
        items = [item for item in self.ls(include_jax=False) if item.kind in _EXPLAINABLE_KINDS]
        items.sort(key=lambda item: -item.created)
        if name:
            selected_items = [item for item in items if item.name == name]
        else:
            selected_items = [item for item in items if not item.is_tiny]
        if name is not None and not selected_items:
            selected_items = [self._resolve_key_prefix(name, "function or key")]
        return [
            explain_miss(
                entry.header,
                entry.description,
                self._iter_readable_entries(_list_earlier_items_of_function(entry, items)),
            )
            for entry in self._iter_readable_entries(selected_items)
            if entry.header.kind != "trace" or not entry.header.variant
        ]

    def _list_cachekit_directories(self) -> list[Path]:
        """List `directory`, and the cachekit directory inside it if it is JAX's cache directory."""
        subdirectory = self.directory / "cachekit"
        if any(subdirectory.glob("cachekit-*.journal")):
            return [self.directory, subdirectory]
        return [self.directory]

    def _list_jax_directories(self) -> set[Path]:
        directories = {self.directory}
        if self.directory.name == "cachekit":
            directories.add(self.directory.parent)
        if not self._options.path and (jax_directory := find_jax_cache_directory()):
            directories.add(Path(jax_directory).expanduser())
        return {path.resolve() for path in directories if os.access(path, os.R_OK)}

    def _resolve_key_prefix(self, prefix: str, description: str = "key") -> Item:
        """Return the only entry whose key starts with `prefix`. Errors call it a `description`."""
        digits = prefix.strip().lower().removesuffix(".entry")
        matches = [item for item in self.ls() if digits and item.key.startswith(digits)]
        if len(matches) > 1:
            raise CachekitError(f"{len(matches)} keys start with {prefix!r}. Give more digits.")
        if not matches:
            raise CachekitError(f"{self.directory} has no {description} like {prefix!r}.")
        return matches[0]

    def _read_entry(self, item: Item) -> CacheEntry:
        directory = CacheDirectory(Path(item.path).parent)
        try:
            entry = directory.read_entry(item.key, self._options["secret"])
            if entry is None:
                raise UnreadableEntryError(
                    "it belongs to JAX's cache" if item.kind == "jax" else "it has been deleted"
                )
            _ = entry.description  # It is decoded lazily, and that can raise.
        except UnreadableEntryError as error:
            raise CachekitError(
                f"Cannot read the entry {item.key[:12]}: {error}. See `cachekit verify`."
            ) from None
        return entry

    def _iter_readable_entries(self, items: Sequence[Item]) -> Iterator[CacheEntry]:
        for item in items:
            with contextlib.suppress(CachekitError):
                yield self._read_entry(item)

    def _list_deletable_items(self, name: str | None, include_jax: bool) -> list[Item]:
        return [item for item in self.ls(name, include_jax=include_jax) if item.kind != "newer"]

    def _check_writable(self) -> None:
        if self._options["read_only"]:
            raise CachekitError(f"{self.directory} is set to be read-only.")

    def _delete_items(self, items: list[Item], include_quarantined: bool = False) -> list[Item]:
        """Delete `items` and stale files. `include_quarantined` also deletes `.aside` files."""
        self._check_writable()
        failed_items = [item for item in items if not inventory.delete_entry(item)]
        for path in self._list_cachekit_directories():
            eviction.remove_stale_files(
                CacheDirectory(path), include_quarantined=include_quarantined
            )
        if failed_items:
            raise CachekitError(
                f"Cannot delete {len(failed_items)} entries, such as {failed_items[0].path}."
            )
        return items


def _list_earlier_items_of_function(entry: CacheEntry, newest_first: list[Item]) -> list[Item]:
    """List the latest items before `entry` that have its function name and kind."""
    header = entry.header
    earlier_items = [
        item
        for item in newest_first
        if (item.name, item.kind) == (header.name, header.kind) and item.created < header.created
    ]
    return earlier_items[:_MAX_COMPARED_ENTRIES]


CacheLike = Cache | PathLike | None


def get_store_config(cache: CacheLike) -> StoreConfig:
    return cache._options if isinstance(cache, Cache) else StoreConfig.from_arguments(cache)


def configure(*, cache: CacheLike) -> None:
    """Set the default cache, for whole programs and for subfunctions without a `cache` option.

    Args:
        cache: A `Cache` or a directory. `None` restores the default.

    Raises:
        TypeError: If `cache` has any other type.
    """
    set_default_store_config(get_store_config(cache))
