"""As much of the Hugging Face hub as its client needs, on loopback."""

import base64
import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from urllib.parse import urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.repositories, self.private = f"http://127.0.0.1:{self.server_port}", {}, set()
        self.sent = []
        """The first byte of each answer with weights."""
        self.mishaps = []
        """For the next of those answers: "drop" or "stall" halfway, or "spoil" a byte."""
        self.stalled, self.released = Event(), Event()

    def add(self, name, folder):
        self.repositories[name] = {file.name: file.read_bytes() for file in folder.iterdir()}


class Handler(BaseHTTPRequestHandler):
    def answer(self, content, status=200, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content_Length": len(content)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def do_GET(self):
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/?(\w*)/?\w*/?(.*)", urlsplit(self.path).path)
        name, kind, file = found.groups() if found else ("", "", "")
        if (files := self.server.repositories.get(name)) is None:
            return self.answer(b"", 404, X_Error_Code="RepoNotFound")
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        if kind == "tree":
            return self.answer([{"type": "file", "path": f, "size": len(files[f]), "oid": "0"} for f in files])
        if kind != "resolve":
            siblings = [{"rfilename": each} for each in files]
            return self.answer(
                {"id": name, "sha": commit, "siblings": siblings, "private": name in self.server.private}
            )
        if file not in files:
            return self.answer(b"", 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.send(file, files[file], X_Repo_Commit=commit, ETag=hashlib.sha256(files[file]).hexdigest())

    do_HEAD = do_GET

    def send(self, file, content, **headers):
        hub, (first, last) = self.server, self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        part, mishap = content[int(first) : int(last) + 1 if last else None], None
        if self.command == "GET" and not last and file.endswith((".bin", ".safetensors")):
            hub.sent.append(int(first))
            mishap = hub.mishaps.pop(0) if hub.mishaps else None
        sent = {"spoil": part[:-1] + bytes([part[-1] ^ 1]), None: part}.get(mishap, part[: len(part) // 2])
        self.answer(sent, 206 if "Range" in self.headers else 200, Content_Length=len(part), **headers)
        if mishap == "stall":
            hub.stalled.set()
            hub.released.wait(120)

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.path == "/api/repos/create":
            fields = json.loads(body)
            name = f"{fields['organization']}/{fields['name']}"
            if name not in hub.repositories and (fields.get("private") or fields.get("visibility") == "private"):
                hub.private.add(name)
            hub.repositories.setdefault(name, {})
            self.answer({"url": f"{hub.url}/{name}"})
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.answer({"files": [each | {"uploadMode": "regular", "shouldIgnore": False} for each in files]})
        elif "/commit/" in self.path:
            name = self.path.removeprefix("/api/models/").partition("/commit/")[0]
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.repositories[name] |= {each["path"]: base64.b64decode(each["content"]) for each in files}
            self.answer({"commitUrl": f"{hub.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.answer({})

    def log_message(self, *_):
        pass


@contextmanager
def running():
    with Hub() as hub:
        Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        yield hub
        hub.released.set()
        hub.shutdown()
