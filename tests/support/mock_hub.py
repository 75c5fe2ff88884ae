"""A Hugging Face hub on loopback, with one repository."""

import hashlib
import json
import re
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, HTTPServer

NAME = "someone/tiny"


class MockHub(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # commits and branches, each with its commit and its folder
        self.requests = []  # (method, file name), or None for the name of the listing
        self.failures = defaultdict(list)  # by file name: the statuses of the next answers
        self.failure = None  # a status and an error code, for every answer
        self.is_reachable = self.has_listing = True
        self.is_mirror = False  # a mirror's 404 does not say what is missing

    def publish(self, folder):
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.revisions["main"] = self.revisions[commit] = commit, folder
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        match = re.fullmatch(f"/{NAME}/resolve/(\\w+)/(.+)|/api/models/{NAME}/tree/(\\w+)", path)
        revision, filename = (match[1] or match[3], match[2]) if match else (None, None)
        if match:
            hub.requests.append((self.command, filename))
        if not hub.is_reachable:
            return None
        if hub.failure:
            return self._fail(*hub.failure)
        if hub.failures[filename]:
            return self._fail(hub.failures[filename].pop())
        if revision not in hub.revisions:
            return self._fail(404, "RevisionNotFound" if match else "RepoNotFound")
        commit, folder = hub.revisions[revision]
        if filename is None:
            listing = [{"type": "file", "path": one.name, "size": 1, "oid": "0"} for one in folder.iterdir()]
            return self._send(200, {}, json.dumps(listing).encode()) if hub.has_listing else self._fail(404)
        if not (folder / filename).is_file():
            return self._send(404, {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = (folder / filename).read_bytes()
        return self._send(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}, content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _fail(self, status, code=None):
        self._send(status, {"X-Error-Code": code} if code else {})

    def _send(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)
