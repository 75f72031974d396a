"""A hub with one repository, and the separate host that its large files redirect to."""

import hashlib
import json
import threading
from collections import Counter, namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

from huggingface_hub.constants import DEVICE_CODE_OAUTH_CLIENT_ID

NAME = "owner/model"
PAGE_SIZE = 5

Request = namedtuple("Request", "server method path headers")


def blob_hash(name, contents):
    if name.endswith(".safetensors"):
        return hashlib.sha256(contents).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(contents) + contents).hexdigest()


class MockHub:
    def __init__(self, files, tls=None):
        self.files = dict(files)
        self.commit = "1" * 40
        self.branch = "main"
        self.requests = []
        self.bytes_sent = Counter()  # of each file's contents
        self.meeting = threading.Barrier(1)
        # What the next downloads of each file do in place of succeeding; see _send_file.
        self.mishaps = {}
        # A status and an X-Error-Code for the requests whose path contains a key.
        self.refusals = {}
        # A status and headers for each of the next requests whose path contains a key.
        self.limits = {}
        # What each refresh token buys, once.
        self.grants = {}
        self.storage_methods = {"GET", "HEAD"}
        self.edit_entry = lambda entry: entry
        self.closing = threading.Event()
        self.servers = []
        self.url = self._serve("hub", tls)
        self.storage_url = self._serve("storage", tls)

    def close(self):
        self.closing.set()
        while self.servers:
            server = self.servers.pop()
            server.shutdown()
            server.server_close()

    def downloads(self, name):
        """The Range header, or None, of each request that was sent the file's contents."""
        server = "storage" if name.endswith(".safetensors") else "hub"
        return [
            request.headers["Range"]
            for request in self.requests
            if request[:2] == (server, "GET") and request.path.endswith(f"/{name}")
        ]

    def meet_in_storage(self, count):
        """Makes requests for large files fail, unless `count` of them are open at once."""
        self.meeting = threading.Barrier(count, timeout=20)

    def _serve(self, role, tls):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.role = self, role
        server.handle_error = lambda *_: None  # clients hang up on purpose
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.servers.append(server)
        return f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        assert (self.path, form["grant_type"]) == ("/oauth/token", ["refresh_token"])
        assert form["client_id"] == [DEVICE_CODE_OAUTH_CLIENT_ID]
        grant = self.server.hub.grants.pop(form["refresh_token"][0], None)
        self._send(200 if grant else 400, json.dumps(grant or {"error": "invalid_grant"}).encode())

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        path = unquote(url.path)
        hub.requests.append(Request(self.server.role, self.command, path, self.headers))
        api, resolve = f"/api/models/{NAME}/", f"/{NAME}/resolve/"
        for key, (status, code) in hub.refusals.items():
            if key in path:
                return self._send(status, b"<html>", {"X-Error-Code": code})
        for key, replies in hub.limits.items():
            if key in path and replies:
                status, headers = replies.pop(0)
                return self._send(status, b"", headers)
        if self.server.role == "storage" and self.command not in hub.storage_methods:
            return self._send(403, b"")
        if self.server.role == "storage":
            hub.meeting.wait()
            return self._send_file(path[1:])
        if url.path == f"{api}revision/{quote(hub.branch, safe='')}":
            return self._send(200, json.dumps({"id": NAME, "sha": hub.commit}).encode())
        if path == f"{api}tree/{hub.commit}":
            return self._send_tree(int(parse_qs(url.query).get("cursor", [0])[0]))
        if path.startswith(api):
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if path.startswith(resolve):
            return self._resolve(*map(unquote, url.path.removeprefix(resolve).split("/", 1)))
        return self._send(401, b"", {"X-Error-Code": "RepoNotFound"})

    def _send(self, status, body, headers=None, sent_bytes=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:sent_bytes])

    def _send_tree(self, cursor):
        hub, entries = self.server.hub, []
        for name, contents in list(hub.files.items())[cursor : cursor + PAGE_SIZE]:
            facts = {"oid": blob_hash(name, contents), "size": len(contents)}
            if name.endswith(".safetensors"):
                facts = {**facts, "oid": "0" * 40, "lfs": {**facts, "pointerSize": 134}}
            entries.append(hub.edit_entry({"type": "file", "path": name, **facts}))
        headers = {}
        if cursor + PAGE_SIZE < len(hub.files):
            following = f"{hub.url}{urlsplit(self.path).path}?cursor={cursor + PAGE_SIZE}"
            headers["Link"] = f'<{following}>; rel="next"'
        self._send(200, json.dumps(entries).encode(), headers)

    def _resolve(self, revision, name):
        hub = self.server.hub
        headers = {"X-Repo-Commit": hub.commit}
        if revision not in (hub.branch, hub.commit):
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if name not in hub.files:
            return self._send(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        if not name.endswith(".safetensors"):
            return self._send_file(name)
        headers["Location"] = f"{hub.storage_url}/{quote(name)}"
        headers["X-Linked-Etag"] = f'"{blob_hash(name, hub.files[name])}"'
        return self._send(302, b"Found", headers | {"X-Linked-Size": len(hub.files[name])})

    def _send_file(self, name):
        hub, status = self.server.hub, 200
        contents = hub.files[name]
        headers = {"X-Repo-Commit": hub.commit, "ETag": f'"{blob_hash(name, contents)}"'}
        mishap = hub.mishaps[name].pop(0) if hub.mishaps.get(name) else None
        if mishap == "busy":
            return self._send(503, b"<html>")
        if mishap == "corrupt":
            contents = bytes(len(contents))
        if mishap == "overlong":
            contents += b"more"
        if self.headers["Range"] and mishap not in ("ignore range", "ignore range and hang"):
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            first, last = int(first) + (mishap == "wrong range"), int(last or len(contents) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(contents)}"
            status, contents = 206, contents[first : last + 1]
        half = len(contents) // 2
        shortened = {"drop": half, "hang": half, "ignore range and hang": half, "silent": 0}
        hub.bytes_sent[name] += shortened.get(mishap, len(contents))
        self._send(status, contents, headers, shortened.get(mishap))
        if mishap in shortened and mishap != "drop":
            hub.closing.wait(60)
        return None
