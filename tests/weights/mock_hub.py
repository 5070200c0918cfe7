"""The few Hugging Face routes that `pull` uses, serving each `root/OWNER/NAME` folder as a repository."""

import json
import re
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class MockHub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.downloads = []
        self.on_download = lambda: None

    def repository(self, name):
        (self.root / name).mkdir(parents=True)
        return self.root / name


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(tree|revision|resolve)/[^/]+/?(.*)", path)
        if not route or not (self.server.root / route[1]).is_dir():
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
            return
        repo, action, name = route.groups()
        folder = self.server.root / repo
        files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
        if action == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            self.reply(200, json.dumps(tree).encode(), {})
        elif action == "revision":
            self.reply(200, json.dumps({"id": repo, "sha": COMMIT}).encode(), {})
        elif "gated" in repo:
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            if self.command == "GET":
                self.server.downloads.append(name)
                self.server.on_download()
            self.reply(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": sha1(files[name]).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
