"""As much of the Hugging Face Hub's HTTP interface as a push and a download use, on loopback."""

import base64
import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40
TOKEN = "hf_test"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.created, self.files, self.blobs, self.fetched = {}, {}, {}, set()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_GET(self):
        repo, _, rest = self.path[1:].partition("/resolve/")
        name = rest.partition("/")[2]
        if (content := self.server.files.get((repo, name))) is None:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        self.server.fetched.add(name)
        self.reply(content, X_Repo_Commit=COMMIT, ETag=f'"{hashlib.sha256(content).hexdigest()}"')

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.body()
        self.reply({})

    def do_POST(self):
        hub, body = self.server, self.body()
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if "/commit/" in self.path:
            return self.commit([json.loads(line) for line in body.splitlines()])
        request = json.loads(body)
        if self.path == "/api/repos/create":
            repo = f"{request['organization']}/{request['name']}"
            hub.created.setdefault(repo, request)
            self.reply({"url": f"{hub.url}/{repo}"})
        elif "/preupload/" in self.path:
            for file in request["files"]:
                large = file["path"].endswith(".safetensors")
                file.update(uploadMode="lfs" if large else "regular", shouldIgnore=False)
            self.reply(request)
        elif self.path.endswith("/objects/batch"):
            for blob in request["objects"]:
                blob["actions"] = {"upload": {"href": f"{hub.url}/blobs/{blob['oid']}"}}
            self.reply({"objects": request["objects"]})
        else:
            self.reply({})

    def commit(self, lines):
        hub, repo = self.server, self.path.removeprefix("/api/models/").partition("/commit/")[0]
        for file in (line["value"] for line in lines if line["key"] != "header"):
            content = hub.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
            hub.files[repo, file["path"]] = content
        self.reply({"commitUrl": f"{hub.url}/{repo}/commit/{COMMIT}", "commitOid": COMMIT})
