"""A Hub on loopback that serves one folder, ignores Range, and can damage a file on its way."""

import hashlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPO = "test/tiny"
COMMIT = "c0ffee" + "0" * 34


class MockHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.faults = {}  # by file name: from the right bytes to those that are sent
        self.downloads = Counter()
        self.paths = []
        self.token = None  # if set, the model is gated
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, *_):
        pass  # tests kill clients in the middle of a reply

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        name = path.partition("/resolve/")[2].partition("/")[2]
        hub.paths.append(path)
        if path == f"/api/models/{REPO}/revision/absent":
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif path.partition("/revision/")[0] == f"/api/models/{REPO}":
            info = {"id": REPO, "sha": COMMIT, "siblings": [{"rfilename": file} for file in hub.files]}
            self.reply(200, json.dumps(info).encode())
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        elif path.startswith(f"/{REPO}/resolve/") and name in hub.files:
            data = hub.files[name]
            hub.downloads[name] += self.command == "GET"
            headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": COMMIT}
            self.reply(200, data, headers, hub.faults.get(name, bytes))
        else:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None, fault=bytes):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(fault(body))

    def log_message(self, *_):
        pass
