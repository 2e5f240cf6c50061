"""A stand-in for GitHub's REST API on loopback, with its paging, redirects and limits."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

TOKEN = "ghs_test"


class GitHub:
    def __init__(self):
        self.url = None
        self.artifacts = []
        self.gist = {}  # name: content
        self.comments = []
        self.faults = []  # (a regex for the path, status, headers), each answered once
        self.requests = []

    def add_artifact(self, name, data, **fields):
        listed = {
            "id": 1000 - len(self.artifacts),
            "name": name,
            "size_in_bytes": len(data),
            "expired": False,
        }
        listed["created_at"] = f"2026-01-01T00:00:00.{len(self.artifacts):03}Z"
        listed["digest"] = f"sha256:{hashlib.sha256(data).hexdigest()}"
        self.artifacts.append((listed | fields, data))

    def answer(self, method, url, authorization, body):
        path, query = urlsplit(url).path, parse_qs(urlsplit(url).query)
        self.requests.append((method, path))
        if fault := next((one for one in self.faults if re.search(one[0], path)), None):
            self.faults.remove(fault)
            return fault[1], {"message": "fault"}, fault[2]
        if blob := re.fullmatch(r"/storage/(\d+)", path):
            data = next(data for listed, data in self.artifacts if listed["id"] == int(blob[1]))
            return (403, {}, {}) if authorization else (200, data, {})
        if authorization != f"Bearer {TOKEN}":
            return 401, {"message": "Bad credentials"}, {}
        path = path.removeprefix("/api/v3")
        if path == "/repos/acme/models/actions/runs/7/artifacts":
            page, headers = self._page([listed for listed, _ in self.artifacts], path, query)
            return 200, {"total_count": len(self.artifacts), "artifacts": page}, headers
        if found := re.fullmatch(r"/repos/acme/models/actions/artifacts/(\d+)/zip", path):
            return (
                302,
                b"",
                {"Location": self.url.replace("/api/v3", f"/storage/{found[1]}?sig=signed")},
            )
        return self._publishing(method, path, query, body)

    def _publishing(self, method, path, query, body):
        if path == "/gists/abc123":
            self.gist |= {
                name: file["content"] for name, file in (body["files"] if body else {}).items()
            }
            return 200, {"files": {name: {"content": text} for name, text in self.gist.items()}}, {}
        if body and len(body.get("body", "")) > 65_536:
            return 422, {"message": "Body is too long"}, {}
        if path == "/repos/acme/models/issues/5/comments":
            if method == "GET":
                return 200, *self._page(self.comments, path, query)
            self.comments.append({"id": len(self.comments), "user": {"type": "Bot"}, **body})
            return 201, self.comments[-1], {}
        if found := re.fullmatch(r"/repos/acme/models/issues/comments/(\d+)", path):
            self.comments[int(found[1])] |= body
            return 200, {}, {}
        return 404, {"message": "Not Found"}, {}

    def _page(self, items, path, query):
        size, page = min(int(query.get("per_page", [30])[0]), 100), int(query.get("page", [1])[0])
        link = f'<{self.url}{path}?per_page={size}&page={page + 1}>; rel="next"'
        return items[(page - 1) * size : page * size], {"Link": link} if page * size < len(
            items
        ) else {}


@contextmanager
def running_github(on_network=lambda function: function()):
    github = GitHub()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body, headers = github.answer(
                self.command, self.path, self.headers["Authorization"], sent and json.loads(sent)
            )
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(data)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST = do_PATCH = respond

        def log_message(self, *_):
            pass

    with on_network(lambda: ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        github.url = f"http://127.0.0.1:{server.server_port}/api/v3"  # as on GitHub Enterprise
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield github
        finally:
            server.shutdown()
