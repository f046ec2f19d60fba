"""A stand-in for the hub on a loopback port: accounts, repositories, commits and LFS, with planned faults.

The real huggingface_hub client talks to it. It follows that client's requests, and was never compared with the hub.
"""

import base64
import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import constants, hf_api

TOKEN = "hf_" + "ModelWrittenForTheStandIn".ljust(34, "x")
SIGNATURE = "signed-for-this-upload"  # in the addresses of large files
USER = "ada"
PART_BYTES = 40_000  # a larger LFS file is sent in parts
REPOSITORY = r"(?P<name>[^/]+/[^/]+)"
API = f"/api/models/{REPOSITORY}"
ROUTES = {
    "whoami": ("GET", "/api/whoami-v2"),
    "create": ("POST", "/api/repos/create"),
    "validate": ("POST", "/api/validate-yaml"),
    "info": ("GET", f"{API}(/revision/(?P<revision>[^/]+))?"),
    "writable": ("GET", f"{API}/auth-check/write"),
    "branch": ("POST", f"{API}/branch/(?P<branch>[^/]+)"),
    "tree": ("GET", f"{API}/tree/(?P<revision>[^/]+)"),
    "paths": ("POST", f"{API}/paths-info/(?P<revision>[^/]+)"),
    "preupload": ("POST", f"{API}/preupload/(?P<revision>[^/]+)"),
    "commit": ("POST", f"{API}/commit/(?P<revision>[^/]+)"),
    "batch": ("POST", f"/{REPOSITORY}.git/info/lfs/objects/batch"),
    "xet": ("GET", f"{API}/xet-write-token/[^/]+"),
    "put": ("PUT", r"/storage/(?P<oid>\w+)(/(?P<part>\d+))?"),
    "join": ("POST", r"/storage/(?P<oid>\w+)"),
    "resolve": ("GET", f"/{REPOSITORY}/resolve/(?P<revision>[^/]+)/(?P<path>.+)"),
}


class Refusal(Exception):
    def __init__(self, status, message="", headers=None):
        self.status = status
        self.message = message
        self.headers = headers or {}


@dataclass
class Fault:
    """What the next `times` requests of a route get: a status, "drop", "stall", or "lose" (done, but not answered)."""

    route: str  # or "*"
    what: object
    times: float = float("inf")
    headers: dict = field(default_factory=dict)


@dataclass
class Revision:
    id: str
    title: str
    files: dict  # bytes, by name
    titles: dict  # of the commit that last changed each


@dataclass
class Repository:
    private: bool
    branches: dict = field(default_factory=lambda: {"main": [Revision("0" * 40, "initial commit", {}, {})]})

    @property
    def files(self):
        return self.branches["main"][-1].files

    @property
    def titles(self):
        return [revision.title for revision in self.branches["main"][1:]]

    def commit(self, title, changes, branch="main"):
        """Add a commit. None in `changes` deletes a file."""
        head = self.branches[branch][-1]
        files = {name: content for name, content in (head.files | changes).items() if content is not None}
        titles = head.titles | {name: title for name in changes if head.files.get(name) != changes[name]}
        commit_id = hashlib.sha1(f"{head.id}{title}".encode()).hexdigest()
        self.branches[branch].append(Revision(commit_id, title, files, titles))
        return commit_id

    def at(self, revision):
        if revision in self.branches:
            return self.branches[revision][-1]
        for found in (commit for commits in self.branches.values() for commit in commits if commit.id == revision):
            return found
        raise Refusal(404, "no such revision", {"X-Error-Code": "RevisionNotFound"})


def is_large(name):
    return name.endswith((".safetensors", ".gguf", ".bin"))


def blob_id(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def file_entry(revision, name):
    content = revision.files[name]
    entry = {"type": "file", "path": name, "size": len(content), "oid": blob_id(content)}
    if is_large(name):
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return entry


class Hub(ThreadingHTTPServer):
    """The hub's state, and a method for each of `ROUTES`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.account = {"name": USER, "orgs": [], "auth": {"accessToken": {"role": "write"}}}
        self.writable = {USER}  # the owners whose repositories the token may change
        self.repositories = {}
        self.objects = {}  # LFS files, by SHA-256
        self.faults = []
        self.requests = []  # each one's route and time
        self.received = []  # each one's address and body, and the files in a commit, decoded
        self.closing = threading.Event()
        self._parts = {}

    def add(self, name, private=True, files=None):
        """Make a repository as a user would, by other means than treadle."""
        self.repositories[name] = Repository(private)
        if files:
            self.repositories[name].commit("Add files", files)
        return self.repositories[name]

    def fail(self, route, what, times=float("inf"), **headers):
        self.faults.append(Fault(route, what, times, {key.replace("_", "-"): headers[key] for key in headers}))

    def times_of(self, route):
        return [moment for asked, moment in self.requests if asked == route]

    def handle_error(self, request, client_address):
        """Say nothing of a client that was killed."""

    def _repository(self, name, write=False):
        if name not in self.repositories:
            raise Refusal(404, "Repository not found", {"X-Error-Code": "RepoNotFound"})
        if write:
            self._check_owner(name.partition("/")[0])
        return self.repositories[name]

    def _check_owner(self, owner):
        if owner not in self.writable:
            raise Refusal(403, f"You don't have the rights to write under {owner}")

    def on_whoami(self, request):
        return self.account

    def on_validate(self, request):
        return {}

    def on_create(self, request):
        given = json.loads(request.body)
        owner = given["organization"] or USER
        name = f"{owner}/{given['name']}"
        self._check_owner(owner)
        if name in self.repositories:
            raise Refusal(409, "You already created this model repo", {"url": f"{self.url}/{name}"})
        self.add(name, private=given.get("visibility") == "private" or given.get("private", False))
        return {"url": f"{self.url}/{name}"}

    def on_info(self, request, name, revision="main"):
        repository = self._repository(name)
        found = repository.at(revision)
        siblings = [{"rfilename": file} for file in found.files]
        return {"id": name, "private": repository.private, "sha": found.id, "siblings": siblings}

    def on_writable(self, request, name):
        self._repository(name, write=True)
        return {}

    def on_branch(self, request, name, branch):
        branches = self._repository(name, write=True).branches
        if branch in branches:
            raise Refusal(409, "Reference already exists")
        branches[branch] = list(branches["main"])
        return {}

    def on_tree(self, request, name, revision):
        found = self._repository(name).at(revision)
        entries = [file_entry(found, file) for file in found.files]
        if "expand=true" in request.path.lower():
            for entry in entries:
                title = found.titles[entry["path"]]
                entry["lastCommit"] = {"id": found.id, "title": title, "date": "2026-01-01T00:00:00.000Z"}
        return entries

    def on_paths(self, request, name, revision):
        found = self._repository(name).at(revision)
        return [file_entry(found, file) for file in parse_qs(request.body.decode())["paths"] if file in found.files]

    def on_preupload(self, request, name, revision):
        found = self._repository(name, write=True).at(revision)
        given = json.loads(request.body)
        ignored = (given.get("gitIgnore") or found.files.get(".gitignore", b"").decode()).split()
        answers = []
        for path in (file["path"] for file in given["files"]):
            answer = {
                "path": path,
                "uploadMode": "lfs" if is_large(path) else "regular",
                "shouldIgnore": path in ignored,
            }
            if path in found.files:
                entry = file_entry(found, path)
                answer["oid"] = entry.get("lfs", entry)["oid"]
            answers.append(answer)
        return {"files": answers}

    def on_batch(self, request, name):
        self._repository(name, write=True)
        objects = json.loads(request.body)["objects"]
        for item in (item for item in objects if item["oid"] not in self.objects):
            address = f"{self.url}/storage/{item['oid']}"
            item["actions"] = {"upload": {"href": f"{address}?signature={SIGNATURE}"}}
            if item["size"] > PART_BYTES:
                numbers = range(1, -(-item["size"] // PART_BYTES) + 1)
                parts = {f"{number:05}": f"{address}/{number}?signature={SIGNATURE}" for number in numbers}
                item["actions"]["upload"]["header"] = {"chunk_size": str(PART_BYTES), **parts}
        return {"objects": objects}

    def on_xet(self, request, name):
        raise Refusal(404, "this hub has only LFS")

    def on_put(self, request, oid, part=None):
        self._parts.setdefault(oid, {})[int(part or 1)] = request.body
        return {} if part else self.on_join(request, oid)

    def on_join(self, request, oid):
        content = b"".join(part for _, part in sorted(self._parts.pop(oid).items()))
        if hashlib.sha256(content).hexdigest() != oid:
            raise Refusal(400, "the checksum differs")
        self.objects[oid] = content
        self.received.append(content)
        return {}

    def on_commit(self, request, name, revision):
        repository = self._repository(name, write=True)
        head = repository.at(revision)
        header, *lines = map(json.loads, request.body.splitlines())
        if header["value"].get("parentCommit", head.id) != head.id:
            raise Refusal(412, "A commit has happened since")
        changes = {}
        for line in lines:
            value = line["value"]
            if line["key"] == "file":
                changes[value["path"]] = base64.b64decode(value["content"])
                self.received.append(changes[value["path"]])
            elif line["key"] == "lfsFile" and value["oid"] in self.objects:
                changes[value["path"]] = self.objects[value["oid"]]
            elif line["key"] == "deletedFile" and value["path"] in head.files:
                changes[value["path"]] = None
            else:
                raise Refusal(400, f"cannot apply {line['key']} to {value['path']}")
        commit_id = repository.commit(header["value"]["summary"], changes, revision)
        return {"commitUrl": f"{self.url}/{name}/commit/{commit_id}", "commitOid": commit_id}

    def on_resolve(self, request, name, revision, path):
        found = self._repository(name).at(revision)
        request.extra_headers["X-Repo-Commit"] = found.id
        if path not in found.files:
            raise Refusal(404, "Entry not found", {"X-Error-Code": "EntryNotFound"})
        return found.files[path]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        self.extra_headers = {}
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route, arguments = self._route()
        hub.requests.append((route, time.monotonic()))
        hub.received += [self.path.encode(), self.body]
        fault = next((fault for fault in hub.faults if fault.route in (route, "*") and fault.times > 0), None)
        what = fault and fault.what
        if fault:
            fault.times -= 1
        if what == "stall":
            hub.closing.wait()
        if what in ("stall", "drop"):
            return
        try:
            if isinstance(what, int):
                raise Refusal(what, "a planned fault", fault.headers)
            if route is None:
                raise Refusal(404, "no such route")
            if route not in ("put", "join") and self.headers["Authorization"] != f"Bearer {TOKEN}":
                raise Refusal(401, "Invalid credentials in Authorization header")
            answer = getattr(hub, f"on_{route}")(self, **arguments)
        except Refusal as refusal:
            self.extra_headers |= {"X-Error-Message": refusal.message, **refusal.headers}
            self._send(refusal.status, {"error": refusal.message, "url": refusal.headers.get("url")})
            return
        if what != "lose":
            self._send(200, answer)

    do_HEAD = do_POST = do_PUT = do_GET

    def _route(self):
        for route, (method, pattern) in ROUTES.items():
            match = re.fullmatch(pattern, urlsplit(self.path).path)
            if match and method == self.command.replace("HEAD", "GET"):
                return route, {key: unquote(value) for key, value in match.groupdict().items() if value}
        return None, {}

    def _send(self, status, answer):
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for key, value in {"ETag": blob_id(content), "Content-Length": len(content), **self.extra_headers}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch, cache):
    """Run a stand-in, and point this process and those that it starts at it, with its token and an empty cache."""
    hub = Hub()
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    variables = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
    for name, value in (variables | {"HF_HUB_CACHE": str(cache), "HF_TOKEN_PATH": str(cache / "token")}).items():
        monkeypatch.setenv(name, value)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(cache / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    try:
        yield hub
    finally:
        hub.closing.set()
        hub.shutdown()
        hub.server_close()
