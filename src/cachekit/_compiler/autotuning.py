"""Caches XLA's autotuning results, so that a GPU compile after an edit times only its new kernels.

XLA reads and writes the results in a directory. Each compile gets a temporary directory, which is
populated from one cache entry per GPU model, and is stored again if XLA has added to it. The
results are thus signed, evicted and uploaded like any other entry, with the same permissions, and
no key contains a path.
"""

import contextlib
import io
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

import jax

from cachekit import _files, _jax
from cachekit._cache.keys import compute_cache_key, machine
from cachekit._cache.storage import Description, Header, TieredStore, UnreadableEntryError

_ENTRY_KIND = "autotuning"

type AutotuningFiles = dict[str, bytes]
"""The content of each file, by its relative path."""


@contextlib.contextmanager
def reuse_results(
    options: _jax.CompileOptions, device: jax.Device, store: TieredStore
) -> Iterator[None]:
    """Give a compile with `options` the stored results for `device`, and store its new ones.

    This does nothing if `options` already name a directory, as they do when JAX's cache is on.
    """
    debug_options = options.executable_build_options.debug_options
    is_autotuned = "cuda" in device.client.platform_version and not _jax.is_compile_only(device)
    if not is_autotuned or debug_options.xla_gpu_per_fusion_autotune_cache_dir:
        yield
        return
    key_components = {"form": f"{_ENTRY_KIND} 1", **machine.get_cuda_components(device, True)}
    loaded_files = _load_files(store, key_components)
    with contextlib.ExitStack() as stack:
        directory = None
        with contextlib.suppress(OSError):  # There may be no writable temporary directory.
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cachekit-")))
            _write_files(directory, loaded_files)
            debug_options.xla_gpu_per_fusion_autotune_cache_dir = str(directory)
            stack.callback(setattr, debug_options, "xla_gpu_per_fusion_autotune_cache_dir", "")
        yield
        with contextlib.suppress(OSError, ValueError):  # The program's write emits the warning.
            new_files = _read_files(directory) if directory else loaded_files
            if new_files != loaded_files:
                _store_files(store, key_components, loaded_files, new_files)


def _load_files(store: TieredStore, key_components: dict[str, str]) -> AutotuningFiles:
    with contextlib.suppress(UnreadableEntryError, zipfile.BadZipFile):
        if entry := store.find_entry(compute_cache_key(key_components)):
            with zipfile.ZipFile(io.BytesIO(entry.decompress_payload())) as archive:
                return {name: archive.read(name) for name in archive.namelist()}
    return {}


def _store_files(
    store: TieredStore,
    key_components: dict[str, str],
    loaded_files: AutotuningFiles,
    new_files: AutotuningFiles,
) -> None:
    """Store `new_files`, merged with what other compiles stored after `loaded_files` was read."""
    header = Header(
        compute_cache_key(key_components),
        _ENTRY_KIND,
        key_components["GPU model"],
        platform="cuda",
        created=time.time(),
    )
    with store.acquire_lock(header.key):
        merged = _load_files(store, key_components)
        for name, content in new_files.items():
            # Two binary protobuf messages merge by concatenation, and XLA drops the duplicates.
            is_contended = name.endswith(".pb") and merged.get(name) != loaded_files.get(name)
            merged[name] = merged.get(name, b"") + content if is_contended else content
        payload = io.BytesIO()
        with zipfile.ZipFile(payload, "w") as archive:
            for name, content in merged.items():
                archive.writestr(name, content)
        store.write_entry(header, Description(key_components), payload.getvalue())


def _write_files(directory: Path, files: AutotuningFiles) -> None:
    for name, content in files.items():
        path = (directory / name).resolve()
        if path.is_relative_to(directory.resolve()):
            path.parent.mkdir(parents=True, exist_ok=True)
            with _files.open_for_writing(path) as file:
                file.write(content)


def _read_files(directory: Path) -> AutotuningFiles:
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): _files.read_bytes(path) for path in paths}
