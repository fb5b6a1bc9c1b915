"""The remote tier, tested against S3 and HTTP servers that the tests start on loopback."""

import contextlib
import http.server
import logging
import os
import socket
import threading
import warnings

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from helpers import entries

from cachekit import CachekitWarning
from cachekit._cache.storage import entry
from cachekit._cache.storage.remote import RemoteStore

SCRIPT = "result = [cached_subfunction(lambda x: x * n)(2) for n in (3, 4)]"


def make_s3_settings(port):
    return {
        "CACHEKIT_REMOTE": "s3://bucket/team",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@contextlib.contextmanager
def serve_http(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def s3(monkeypatch):
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name, value in make_s3_settings(server.get_host_and_port()[1]).items():
        monkeypatch.setenv(name, value)
    filesystem = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    filesystem.mkdir("bucket")
    yield filesystem
    filesystem.rm("bucket", recursive=True)
    server.stop()


def test_entry_from_one_machine_is_a_hit_on_another(project, s3):
    def run_on_machine(machine, **options):
        return project.run(SCRIPT, CACHEKIT_DIR=machine, CACHEKIT_REMOTE_TIMEOUT=60, **options)

    assert run_on_machine("reader", CACHEKIT_REMOTE_READ_ONLY=1).compiles == 2 and not s3.find(
        "bucket"
    )
    assert run_on_machine("a").compiles == 2
    second = run_on_machine("b")
    assert (second.result, second.hits, len(entries(project.path / "b"))) == ([6, 8], 2, 2)

    s3.pipe_file(s3.find("bucket")[0], b"damaged")
    third = run_on_machine("c", warnings=1)
    assert third.compiles == 1 and "The entry s3://bucket/team/" in third.stderr
    assert run_on_machine("d").hits == 2


class GetAndPutOnlyHandler(http.server.BaseHTTPRequestHandler):
    """Mocks S3 for a role without list permission: a missing key has status 403."""

    protocol_version = "HTTP/1.1"

    def send_body(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def do_GET(self):
        if self.path in self.server.objects:
            return self.send_body(200, self.server.objects[self.path])
        self.send_body(403, f"<Error><Code>{self.server.code}</Code></Error>".encode())

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.objects[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_body(200)


@pytest.mark.parametrize("code", ["AccessDenied", "InvalidAccessKeyId"])
def test_s3_access_denied_is_a_miss_but_invalid_credentials_warn(project, code):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), GetAndPutOnlyHandler) as server:
        server.objects = {}
        server.code = code
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = make_s3_settings(server.server_port) | {"CACHEKIT_REMOTE_TIMEOUT": 60}
        if code == "AccessDenied":
            assert project.run(SCRIPT, CACHEKIT_DIR="a", **settings).compiles == 2
            assert project.run(SCRIPT, CACHEKIT_DIR="b", **settings).hits == 2
        else:
            assert "is not used" in project.run(SCRIPT, warnings=1, **settings).stderr
        server.shutdown()


@pytest.mark.parametrize("status", [401, 403, 404, 500])
def test_http_error_is_distinguished_from_a_miss(status):
    requested_paths = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_error(status)

    with serve_http(Handler) as host:
        remote = RemoteStore(f"http://{host}/team/?token=hunter2", 60, False)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert remote.fetch_entry("0" * 64) is None
    warning_text = " ".join(str(warning.message) for warning in caught)
    assert (f"Error: {status}" in warning_text) == (
        status in (401, 500)
    ) and "hunter2" not in warning_text
    assert requested_paths == [f"/team/{'0' * 64}.entry?token=hunter2"]


def test_upload_to_local_path_is_atomic(tmp_path, monkeypatch):
    sizes = []
    original_replace = os.replace

    def record_size_and_replace(source, destination):
        sizes.append(os.path.getsize(source))
        original_replace(source, destination)

    monkeypatch.setattr(os, "replace", record_size_and_replace)
    remote = RemoteStore(str(tmp_path / "shared"), 60, False)
    remote.upload_entry("0" * 64, bytes(1000))
    remote.wait_for_uploads()
    assert sizes == [1000] and remote.fetch_entry("0" * 64) == bytes(1000)


@pytest.mark.parametrize("state", ["down", "unresponsive"])
def test_unreachable_remote_warns_and_uses_local_tier(project, cache_dir, state):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if state == "unresponsive":
            server.listen()
        settings = make_s3_settings(server.getsockname()[1])
        run = project.run(SCRIPT, warnings=1, seconds=40, CACHEKIT_REMOTE_TIMEOUT="1s", **settings)
    assert run.result == [6, 8] and len(entries(cache_dir)) == 2
    assert "The remote cache s3://bucket/team is not used" in run.stderr


def test_directory_remote_shares_entries_with_same_secret(project):
    remote = {"CACHEKIT_REMOTE": project.path / "new" / "shared", "CACHEKIT_SECRET": "s"}
    project.run(SCRIPT, CACHEKIT_DIR="a", **remote)
    assert project.run(SCRIPT, CACHEKIT_DIR="b", **remote).hits == 2
    wrong_secret = remote | {"CACHEKIT_SECRET": "t"}
    assert project.run(SCRIPT, CACHEKIT_DIR="c", warnings=2, **wrong_secret).hits == 0


def test_unknown_protocol_warning_redacts_password(project):
    run = project.run(SCRIPT, warnings=1, CACHEKIT_REMOTE="nosuch://me:hunter2@127.0.0.1/x")
    assert run.result == [6, 8] and "nosuch" in run.stderr and "hunter2" not in run.stderr


def test_gcs_role_without_list_permission_uploads():

    class NoListingFileSystem(MemoryFileSystem):
        protocol = "gcs", "unlisted"

        def size(self, path):
            if path not in self.store:
                raise OSError(f"Forbidden: b/{path}/o")  # The message that gcsfs raises.
            return super().size(path)

    fsspec.register_implementation("unlisted", NoListingFileSystem, clobber=True)
    remote = RemoteStore("unlisted://bucket", 20, False)
    assert remote.fetch_entry("0" * 64) is None
    remote.upload_entry("0" * 64, b"entry")
    remote.wait_for_uploads()
    assert any(name.endswith(f"{'0' * 64}.entry") for name in NoListingFileSystem.store)


@pytest.mark.parametrize("status", [200, 404, 503])
def test_credentials_are_not_logged_at_any_level(status, caplog, recwarn):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

        do_HEAD = do_GET

    with serve_http(Handler) as host, caplog.at_level(logging.DEBUG):
        RemoteStore(f"http://me:hunter2@{host}/team?token=hunter2", 60, False).fetch_entry("0" * 64)
    messages = [str(warning.message) for warning in recwarn if warning.category is CachekitWarning]
    assert [str(status) in message for message in messages] == ([True] if status == 503 else [])
    assert "hunter2" not in caplog.text + str(messages) and "Basic" not in caplog.text


def test_response_without_content_length_is_read_up_to_the_limit(monkeypatch):
    data = os.urandom(3 << 20)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            with contextlib.suppress(OSError):
                self.wfile.write(data)

    with serve_http(Handler) as host:
        remote = RemoteStore(f"http://{host}", 60, False)
        assert remote.fetch_entry("0" * 64) == data
        monkeypatch.setattr(entry, "MAX_FILE_BYTES", 1 << 20)
        with pytest.raises(entry.UnreadableEntryError, match="over the limit"):
            remote.fetch_entry("0" * 64)
