"""Local servers for upload clients to talk to: two that follow a host's API, and a line that drops."""

import base64
import hashlib
import http.client
import json
import re
import subprocess
import tempfile
from contextlib import contextmanager
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import ThreadingUnixStreamServer
from urllib.parse import parse_qs, unquote, urlsplit

from published import running

TOKEN = "token-for-tests-0123456789"


class Dropped(Exception):
    """Close the connection without a reply."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        try:
            status, answer = self.server.answer(self, body)
        except Dropped:
            return
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if isinstance(answer, bytes) else "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PATCH = do_DELETE = respond


class FlakyLine(ThreadingHTTPServer):
    """Forwards to a real server. Each item of `drops` loses one POST's "request" or its "reply"."""

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), Handler)
        self.port, self.drops, self.posts = port, [], 0

    def answer(self, request, body):
        drop = None
        if request.command == "POST":
            self.posts += 1
            drop = self.drops.pop(0) if self.drops else None
        if drop == "request":
            raise Dropped
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request(request.command, request.path, body, dict(request.headers))
        response = connection.getresponse()
        content = response.read()
        connection.close()
        if drop == "reply":
            raise Dropped
        return response.status, content


class AnacondaHost(ThreadingHTTPServer):
    """An upload is staged, posted to storage, then committed."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.made, self.drops = {}, set(), 0
        self.staged = self.stored = None

    def answer(self, request, body):
        kind, *rest = unquote(request.path).strip("/").split("/", 4)
        if kind == "storage":
            if self.drops:
                self.drops -= 1
                raise Dropped
            form = BytesParser().parsebytes(
                f"Content-Type: {request.headers['Content-Type']}\n\n".encode() + body
            )
            fields = {
                part.get_param("name", header="content-disposition"): part.get_payload(decode=True)
                for part in form.get_payload()
            }
            assert base64.b64decode(fields["Content-MD5"]) == hashlib.md5(fields["file"]).digest()
            self.stored = fields["file"]
            return 201, b""
        if request.headers.get("Authorization", f"token {TOKEN}") != f"token {TOKEN}":
            return 401, {"error": "Invalid Token"}
        if kind in ("", "user"):
            return 200, {"login": "team"}
        if kind in ("package", "release"):
            if request.command == "POST":
                self.made.add(request.path)
            elif request.command == "DELETE":
                self.made.discard(request.path)
                return 201, {}
            # Files from before the host recorded sha256 have only an md5.
            files = [{"basename": name, "md5": file["md5"]} for name, file in self.files.items()]
            found = {"package_types": ["conda"], "files": files, "distributions": files}
            return (200, found) if request.path in self.made else (404, {"error": "Not found"})
        if kind == "dist":
            return (200, {}) if rest[3] in self.files else (404, {"error": "Not found"})
        if kind == "stage":
            self.staged = json.loads(body)
            return 200, {"post_url": f"{self.url}/storage", "form_data": {}, "dist_id": "1"}
        assert kind == "commit"
        md5 = hashlib.md5(self.stored).hexdigest()
        self.files[rest[3]] = {"content": self.stored, "md5": md5, "labels": self.staged["channels"]}
        return 200, {"url": self.url}


class GithubHost(ThreadingUnixStreamServer):
    """The release endpoints of the repository team/demo, with immutable releases, on a Unix socket."""

    API = "https://api.github.localhost/repos/team/demo/releases"

    def __init__(self, socket):
        super().__init__(str(socket), Handler)
        self.release, self.assets, self.failures, self.digests = None, {}, 0, True
        self.page_builds = 0

    def _asset(self, name):
        content = self.assets[name]
        digest = content and self.digests and f"sha256:{hashlib.sha256(content).hexdigest()}"
        state = "starter" if content is None else "uploaded"
        return {"name": name, "state": state, "digest": digest or None, "url": f"{self.API}/assets/{name}"}

    def _release(self):
        urls = {"url": f"{self.API}/1", "upload_url": f"{self.API}/1/assets{{?name,label}}"}
        return {"id": 1, **self.release, **urls, "assets": [self._asset(name) for name in list(self.assets)]}

    def answer(self, request, body):
        if request.headers.get("Authorization") != f"token {TOKEN}":
            return 401, {"message": "Bad credentials"}
        url = urlsplit(request.path)
        route = f"{request.command} {unquote(url.path).removeprefix('/repos/team/demo/releases')}"
        if route == "POST /graphql":
            query = json.loads(body)
            if "ref(" in query["query"]:
                exists = query["variables"]["tagName"] == "refs/tags/v1.0"
                return 200, {"data": {"repository": {"ref": {"id": "1"} if exists else None}}}
            found = self.release and {"databaseId": 1, "isDraft": self.release["draft"]}
            return 200, {"data": {"repository": {"release": found}}}
        if route == "POST /repos/team/demo/pages/builds":
            self.page_builds += 1
            return 201, {"status": "queued"}
        if route in ("POST ", "PATCH /1"):
            self.release = (self.release or {}) | json.loads(body)
            return 201 if route == "POST " else 200, self._release()
        if self.release and (route == "GET /1" or (route == "GET /tags/v1.0" and not self.release["draft"])):
            return 200, self._release()
        if route == "POST /1/assets":
            [name] = parse_qs(url.query)["name"]
            if not self.release["draft"]:
                return 422, {"message": "Cannot upload assets to an immutable release."}
            if name in self.assets:
                error = {"resource": "ReleaseAsset", "code": "already_exists", "field": "name"}
                return 422, {"message": "Validation Failed", "errors": [error]}
            if self.failures and name.endswith(".whl"):
                self.failures -= 1
                self.assets[name] = None
                return 502, {"message": "Bad Gateway"}
            self.assets[name] = body
            return 201, self._asset(name)
        if match := re.fullmatch(r"(GET|DELETE) /assets/(.+)", route):
            if match[1] == "GET":
                return 200, self.assets[match[2]]
            del self.assets[match[2]]
            return 204, b""
        return 404, {"message": "Not Found"}


@contextmanager
def github_on_this_machine(folder):
    """A GithubHost, whose `variables` send gh to its socket and git to its bare `repository`."""
    with tempfile.TemporaryDirectory() as short, running(GithubHost(Path(short, "socket"))) as host:
        Path(short, "config.yml").write_text(f'version: "1"\nhttp_unix_socket: {short}/socket\n')
        host.repository = folder / "remotes/team/demo"
        subprocess.run(["git", "init", "-q", "--bare", host.repository], check=True)
        host.variables = {
            "GH_CONFIG_DIR": short,
            "GH_HOST": "github.localhost",
            "GITHUB_REPOSITORY": "team/demo",
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": f"url.{folder}/remotes/.insteadOf",
            "GIT_CONFIG_VALUE_0": "https://github.localhost/",
        }
        yield host
