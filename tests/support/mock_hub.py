"""A Hub on loopback that serves one folder, ignores Range, and can fail or damage a file on its way."""

import hashlib
import json
import struct
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

REPO = "test/tiny"
COMMIT = "c0ffee" + "0" * 34
LISTING = ""
_XET_CHUNK_BYTES = 2**16


class MockHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.faults = {}  # by file name: from the right bytes to those that are sent
        self.downloads = Counter()
        self.paths = []
        self.token = None  # if set, the model is gated
        self.commit = COMMIT
        self.etag_of = lambda data: hashlib.sha256(data).hexdigest()
        self.errors = {}  # by file name, or LISTING: the statuses and headers that its next GETs are answered with
        self.xet_files = set()  # these are offered through Xet as well
        self.xet_is_down = False
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def use_in_process(self, monkeypatch, cache):
        """Points this process's Hub client here, with a made-up token."""
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, self.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setenv("HF_TOKEN", "test")
        self.cache = cache

    def handle_error(self, *_):
        pass  # tests kill clients in the middle of a reply

    def stop(self):
        self.shutdown()
        self.server_close()


def _xet_hash(name):
    return hashlib.sha256(name.encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        name = path.partition("/resolve/")[2].partition("/")[2]
        hub.paths.append(path)
        if self.command == "GET" and REPO in path and hub.errors.get(name):
            status, headers = hub.errors[name].pop(0)
            self.reply(status, b"", headers)
        elif path == "/xet-token":
            access = {"X-Xet-Access-Token": "test", "X-Xet-Token-Expiration": 2**32}
            self.reply(200, b"{}", access | {"X-Xet-Cas-Url": f"{hub.url}/cas"})
        elif path.startswith(("/cas/v1/reconstructions/", "/xorbs/")) and not hub.xet_is_down:
            self.serve_xet(path)
        elif path == f"/api/models/{REPO}/revision/absent":
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif path.partition("/revision/")[0] == f"/api/models/{REPO}":
            info = {"id": REPO, "sha": hub.commit, "siblings": [{"rfilename": file} for file in hub.files]}
            self.reply(200, json.dumps(info).encode())
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        elif path.startswith(f"/{REPO}/resolve/") and name in hub.files:
            data = hub.files[name]
            hub.downloads[name] += self.command == "GET"
            headers = {"ETag": f'"{hub.etag_of(data)}"', "X-Repo-Commit": hub.commit}
            if name in hub.xet_files:
                headers |= {"X-Xet-Hash": _xet_hash(name), "X-Xet-Refresh-Route": f"{hub.url}/xet-token"}
            self.reply(200, data, headers, hub.faults.get(name, bytes))
        else:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def serve_xet(self, path):
        """Each file is one xorb of uncompressed chunks, and the answer to a query is where to get that."""
        hub, xet_hash = self.server, path.rpartition("/")[2]
        [name] = [name for name in hub.xet_files if _xet_hash(name) == xet_hash]
        data = hub.faults.get(name, bytes)(hub.files[name])
        chunks = [data[start : start + _XET_CHUNK_BYTES] for start in range(0, len(data), _XET_CHUNK_BYTES)]
        xorb = b"".join(struct.pack("<II", len(chunk) << 8, len(chunk) << 8) + chunk for chunk in chunks)
        if path.startswith("/xorbs/"):
            self.reply(206, xorb)
        elif not self.headers.get("Range", "bytes=0-").startswith("bytes=0-"):  # the first answer was for all of it
            self.reply(416, b"")
        else:
            whole = {"range": {"start": 0, "end": len(chunks)}}
            source = whole | {"url": f"{hub.url}/xorbs/{xet_hash}", "url_range": {"start": 0, "end": len(xorb) - 1}}
            term = whole | {"hash": xet_hash, "unpacked_length": len(data)}
            answer = {"offset_into_first_range": 0, "terms": [term], "fetch_info": {xet_hash: [source]}}
            self.reply(200, json.dumps(answer).encode())

    def reply(self, status, body, headers=None, fault=bytes):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(fault(body))

    def log_message(self, *_):
        pass
