import base64
import os
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from tokenmill import InvalidInputError
from tokenmill.options import Options
from tokenmill.vision import downloads, sources

CONTENT = bytes(range(256))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        with suppress(OSError):
            if self.path.startswith(("/to?", "/loop")):
                self.send_response(302)
                self.send_header("location", unquote(self.path.partition("?")[2]) or "/loop")
                self.end_headers()
            elif self.path == "/drip":
                self.wfile.write(b"HTTP/1.0 200 OK\r\nx: ")
                while self.wfile.write(b"y"):
                    time.sleep(0.02)
            else:
                self.send_response(404 if self.path == "/absent" else 200)
                self.end_headers()
                while self.wfile.write(CONTENT * (1000 if self.path == "/endless" else 1)) > len(CONTENT):
                    pass

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def read(url, **options):
    options = Options(**options)
    contents = downloads.download_blocking(sources.urls_to_download({"image": str(url)}, options), options)
    return sources.read_source("image", str(url), options, contents)


def test_base64_as_clients_write_it():
    plain = base64.b64encode(CONTENT).decode()
    for text in (
        plain,
        plain.rstrip("="),
        base64.urlsafe_b64encode(CONTENT).decode(),
        base64.encodebytes(CONTENT).decode(),
    ):
        assert read(f"DATA:image/jpg;charset=utf-8;BASE64,{text}") == CONTENT


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("data:image/png;base64,é!", "cannot be read"),
        ("data:image/png,abcd", "must start as"),
        ("data:;base64," + "A" * 27_000_000, "is over 20000000 bytes"),
        ("ftp://127.0.0.1/a.png", "no http, https or file URL"),
        ("iVBORw0KGgo=", "base64 data URL"),
        ("http://[::z]/", "cannot be read"),
    ],
    ids=range(6),
)
def test_refusals(url, words):
    with pytest.raises(InvalidInputError, match=words):
        read(url)


def test_only_admitted_hosts_are_asked(host):
    port = host.server_port
    for url, hosts in (
        (host.url, None),
        (host.url, ["localhost"]),
        (f"http://localhost@127.0.0.1:{port}", ["localhost"]),
    ):
        with pytest.raises(InvalidInputError, match="`allowed_media_domains` lacks"):
            read(f"{url}/a.png", allowed_media_domains=hosts)
    assert not host.paths
    assert read(f"http://LOCALHOST:{port}/a é.png?b=%20#c", allowed_media_domains=["LocalHost"]) == CONTENT
    assert read(f"{host.url}/to?/b.png", allowed_media_domains=["all"]) == CONTENT
    assert host.paths == ["/a%20%C3%A9.png?b=%20", "/to?/b.png", "/b.png"]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/to?http://localhost:PORT/hidden", "leads to 'localhost', which"),
        ("/to?file://127.0.0.1/hidden", "`allowed_media_domains` lacks"),
        ("/to?http://127.0.0.1:99999/hidden", "cannot be read"),
        ("/loop", "redirects more than 5 times"),
        ("/absent", "answered 404"),
        ("/endless", "is over 20000000 bytes"),
        ("/drip", "did not arrive within"),
    ],
)
def test_an_admitted_host_is_held_to_the_limits(host, monkeypatch, path, words):
    monkeypatch.setattr(downloads, "FETCH_SECONDS", 0.3 if path == "/drip" else 30)
    with pytest.raises(InvalidInputError, match=words):
        read(host.url + path.replace("PORT", str(host.server_port)), allowed_media_domains=["127.0.0.1"])
    assert "/hidden" not in host.paths


def test_only_files_in_the_admitted_folder_are_read(tmp_path):
    (folder := tmp_path / "open").mkdir()
    for path in (folder / "a b.png", tmp_path / "open-not.png"):
        path.write_bytes(CONTENT)
    (folder / "link.png").symlink_to(tmp_path / "open-not.png")
    (tmp_path / "alias").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    for url in (folder / "a b.png", (folder / "a b.png").as_uri()):
        assert read(url, allowed_local_media_path=tmp_path / "alias") == CONTENT
        with pytest.raises(InvalidInputError, match="needs `allowed_local_media_path`"):
            read(url)
    for name, words in (
        *((name, "leads outside") for name in ("link.png", "../open-not.png", "../absent.png")),
        *((name, "names no file") for name in ("pipe", "absent.png", ".")),
        ("a\0", "cannot be read"),
    ):
        with pytest.raises(InvalidInputError, match=words):
            read(f"{folder}/{name}", allowed_local_media_path=folder)
