"""The remote tier, at any fsspec URL. A failing remote delays a program by at most one timeout.

Each request runs on a daemon thread, which is abandoned if it times out. After a failure, the
remote is skipped for `_BACKOFF_SECONDS`.
"""

import concurrent.futures
import contextlib
import functools
import logging
import os
import re
import stat
import threading
import time
import urllib.parse
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from cachekit import _events, _run_context, _shutdown
from cachekit._cache.storage import entry
from cachekit._cache.storage.directory import CacheDirectory

# The timeout of a transfer is the configured timeout plus its duration at this rate.
_MIN_BYTES_PER_SECOND = 1 << 20
_BACKOFF_SECONDS = 300
_UNKNOWN_SIZE = -1
_CHUNK_BYTES = 1 << 20


class RemoteStore:
    def __init__(self, url: str, timeout: float, allow_world_writable: bool) -> None:
        self._url = url
        self._is_http = url.startswith(("http://", "https://"))
        self._timeout = timeout
        self._allow_world_writable = allow_world_writable
        self._backoff_deadline = 0.0
        self._has_warned = False
        self._pending_uploads: list[tuple[Future[Any], float]] = []
        _shutdown.register_callback(self._on_shutdown)
        # The upload threads exist only in the parent process.
        os.register_at_fork(after_in_child=self._pending_uploads.clear)

    def fetch_entry(self, key: str) -> bytes | None:
        """Download an entry, or return `None` on a miss or a failed request.

        Raises:
            UnreadableEntryError: The entry exceeds the size limit.
        """
        if not self._is_usable():
            return None
        size_future = _start_request_thread(lambda: self._fetch_size(key))
        size = self._wait_for_result(size_future, self._compute_deadline(0))
        if size is None:
            return None
        if size == _UNKNOWN_SIZE:
            return self._fetch_stream(key)
        entry.check_file_size(size)
        data_future = _start_request_thread(lambda: self._fetch_leading_bytes(key, size))
        return self._wait_for_result(data_future, self._compute_deadline(size))

    def upload_entry(self, key: str, data: bytes) -> None:
        """Start an upload. The process waits for it when it exits."""
        if self._is_usable():
            future = _start_request_thread(lambda: self._write_entry(key, data))
            self._pending_uploads.append((future, self._compute_deadline(len(data))))
        if _shutdown.is_shutting_down():
            self.wait_for_uploads()

    def get_entry_url(self, key: str) -> str:
        return f"{redact_credentials(self._url).rstrip('/')}/{key}.entry"

    def wait_for_uploads(self) -> None:
        with contextlib.suppress(IndexError):  # Several threads may pop concurrently.
            while True:
                self._wait_for_result(*self._pending_uploads.pop())

    def _on_shutdown(self) -> None:
        # A pending write has not started its upload yet.
        _run_context.current.wait_for_pending_events()
        self.wait_for_uploads()

    def _fetch_leading_bytes(self, key: str, size: int) -> bytes:
        return self._filesystem.cat_file(self._get_entry_path(key), start=0, end=size)

    def _fetch_stream(self, key: str) -> bytes | None:
        """Read an entry whose response has no Content-Length. Each chunk extends the deadline."""
        data = bytearray()

        def read_chunks() -> bytes:
            with self._filesystem.open(self._get_entry_path(key), block_size=0) as file:
                while len(data) <= entry.MAX_FILE_BYTES and (chunk := file.read(_CHUNK_BYTES)):
                    data.extend(chunk)
            return bytes(data)

        start_time = time.monotonic()
        future = _start_request_thread(read_chunks)
        while not future.done():
            remaining_seconds = start_time + self._get_timeout(len(data)) - time.monotonic()
            if remaining_seconds <= 0:
                break
            concurrent.futures.wait([future], remaining_seconds)
        entry.check_file_size(len(data))
        return self._wait_for_result(future, 0)

    def _should_keep_log_record(self, record: logging.LogRecord) -> bool:
        """Return `False` if `record` names this host, since fsspec may log its credentials."""
        host = urllib.parse.urlsplit(self._url).netloc.rpartition("@")[2]
        return host.lower() not in f"{record.getMessage()} {record.exc_info!r}".lower()

    @property
    def _filesystem(self) -> Any:
        return self._filesystem_and_root[0]

    @functools.cached_property
    def _filesystem_and_root(self) -> tuple[Any, str]:
        import fsspec

        options: dict[str, object] = {"use_listings_cache": False}
        if self._is_http:
            options["retries"] = 0  # Retries would exceed the timeout and hide the HTTP status.
            logging.getLogger("fsspec.http").addFilter(self._should_keep_log_record)
        filesystem, root = fsspec.url_to_fs(self._url, **options)
        if "file" in filesystem.protocol and filesystem.exists(root):
            is_world_writable = filesystem.info(root)["mode"] & stat.S_IWOTH
            if is_world_writable and not self._allow_world_writable:
                raise PermissionError("any user can write to it")
        return filesystem, root.rstrip("/")

    def _get_entry_path(self, key: str) -> str:
        root = self._filesystem_and_root[1]
        separator = query = ""
        if self._is_http:
            root, separator, query = root.partition("?")
        return f"{root.rstrip('/')}/{key}.entry{separator}{query}"

    def _fetch_size(self, key: str) -> int | None:
        try:
            size = self._filesystem.size(self._get_entry_path(key))
            return _UNKNOWN_SIZE if size is None else size
        except FileNotFoundError as error:
            # fsspec raises this for every HTTP failure. Without permission to list a bucket, the
            # status for a missing key is 403.
            cause = error.__cause__ if self._is_http else None
            if cause is None or getattr(cause, "status", 0) in (403, 404):
                return None
            raise cause from None
        except PermissionError:
            if "s3" in self._filesystem.protocol and self._is_missing_s3_key(key):
                return None
            raise
        except OSError as error:
            # gcsfs lists the bucket after a miss, which is forbidden for a get/put-only role.
            # Invalid credentials raise a different error.
            if "gcs" in self._filesystem.protocol and str(error).startswith("Forbidden"):
                return None
            raise

    def _is_missing_s3_key(self, key: str) -> bool:
        """Return whether S3 denied access to `key` because it is missing.

        S3 does so for a role without list permission. Invalid credentials get the same response to
        a HEAD request, but a different error code for a GET request.
        """
        try:
            self._fetch_leading_bytes(key, 1)
        except PermissionError as error:
            response = getattr(error.__cause__, "response", {})
            return response.get("Error", {}).get("Code") == "AccessDenied"
        return True  # The entry was written after the HEAD request.

    def _write_entry(self, key: str, data: bytes) -> None:
        filesystem, root = self._filesystem_and_root
        if "file" in filesystem.protocol:  # A reader must not see a partial write.
            return CacheDirectory(Path(root)).write_atomically(f"{key}.entry", data)
        try:
            filesystem.pipe_file(self._get_entry_path(key), data)
        except FileNotFoundError:
            if "s3" not in filesystem.protocol:  # On S3, `makedirs` would create a bucket.
                filesystem.makedirs(root, exist_ok=True)
            filesystem.pipe_file(self._get_entry_path(key), data)

    def _is_usable(self) -> bool:
        if time.monotonic() < self._backoff_deadline:
            return False
        try:  # Import here, so that the import time does not count toward a timeout.
            import fsspec

            fsspec.get_filesystem_class(fsspec.utils.get_protocol(self._url))
        except (ImportError, ValueError) as error:
            self._record_failure(
                f"{error}. It needs the extra `remote`, and the protocol's own package"
            )
            return False
        except RuntimeError as error:  # cachekit was imported after the main thread had ended.
            self._record_failure(str(error))
            return False
        return True

    def _get_timeout(self, size: int) -> float:
        return self._timeout + size / _MIN_BYTES_PER_SECOND

    def _compute_deadline(self, size: int) -> float:
        return time.monotonic() + self._get_timeout(size)

    def _wait_for_result(self, future: Future[Any], deadline: float) -> Any:
        if not concurrent.futures.wait([future], max(deadline - time.monotonic(), 0)).done:
            self._record_failure(
                f"no response within CACHEKIT_REMOTE_TIMEOUT ({self._timeout:g} s)"
            )
        elif error := future.exception():
            self._record_failure(f"{type(error).__name__}: {error}")
        else:
            return future.result()
        return None

    def _record_failure(self, cause: str) -> None:
        self._backoff_deadline = time.monotonic() + _BACKOFF_SECONDS
        if not self._has_warned:
            self._has_warned = True
            message = f"The remote cache {self._url} is not used for now: {cause}."
            _events.warn_once(redact_credentials(message))


_remote_stores: dict[tuple[str, float, bool], RemoteStore] = {}


def get_remote_store(url: str, timeout: float, allow_world_writable: bool) -> RemoteStore:
    settings = url, timeout, allow_world_writable
    if settings in _remote_stores:
        return _remote_stores[settings]
    return _remote_stores.setdefault(settings, RemoteStore(*settings))  # Threads may race here.


def wait_for_all_uploads() -> None:
    for remote in list(_remote_stores.values()):
        remote.wait_for_uploads()


def redact_credentials(text: str) -> str:
    """Replace the userinfo and the query string of each URL in `text` with an ellipsis."""
    text = re.sub(r"://[^/\s]*@", "://…@", text)
    return re.sub(r"(://[^\s?]*\?)\S+", r"\1…", text)


def _start_request_thread(request: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()

    def run_request() -> None:
        try:
            future.set_result(request())
        except BaseException as error:  # Each protocol has its own exception types.
            future.set_exception(error)

    try:
        threading.Thread(target=run_request, name="cachekit-remote", daemon=True).start()
    except RuntimeError as error:  # The interpreter is shutting down.
        future.set_exception(error)
    return future
