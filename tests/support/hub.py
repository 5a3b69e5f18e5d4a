"""A hub on loopback that serves local folders as models, and notes every request."""

import contextlib
import hashlib
import http.server
import json
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # (name, branch or commit) -> (commit, files)
        self.requests = []
        self.firewall = None  # "drop" never answers, and "refuse" closes the connection
        self.closing = threading.Event()

    def publish(self, name, folder, branch="main"):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*.*")}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.revisions[name, branch] = self.revisions[name, commit] = commit, files
        return commit


@contextlib.contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.closing.set()
        hub.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.firewall:
            hub.closing.wait(None if hub.firewall == "drop" else 0)
            return
        owner, model, *rest = path.removeprefix("/api/models").strip("/").split("/")
        name, (kind, revision) = f"{owner}/{model}", rest[:2] or ("revision", "main")
        if "gated" in name or (name, "main") not in hub.revisions:
            return self.answer(401, {"X-Error-Code": "GatedRepo" if "gated" in name else "RepoNotFound"})
        if (name, revision) not in hub.revisions:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[name, revision]
        tags = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if kind == "revision":
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self.answer(200, {}, json.dumps(info).encode())
        if kind == "tree":
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": tags[file]} for file in files]
            return self.answer(200, {}, json.dumps(tree).encode())
        if (file := "/".join(rest[2:])) not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{tags[file]}"'}, files[file])

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
