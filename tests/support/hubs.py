"""A model hub on loopback, which serves one folder under any id."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

COMMIT = "c" * 40


def _handler(files, downloads):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = unquote(urlsplit(self.path).path)
            if "/resolve/" in path:
                name = path.split("/", 5)[5]
                content = files.get(name)
                downloads.extend([name] * (self.command == "GET"))
            elif "/tree/" in path:
                entries = [(name, len(data), hashlib.sha1(data).hexdigest()) for name, data in files.items()]
                content = json.dumps([{"type": "file", "path": p, "size": s, "oid": o} for p, s, o in entries]).encode()
            else:
                listed = [{"rfilename": name} for name in files]
                content = json.dumps({"id": "org/model", "sha": COMMIT, "siblings": listed}).encode()
            self.send_response(404 if content is None else 200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(content or b"").hexdigest())
            self.send_header("Content-Length", str(len(content or b"")))
            self.end_headers()
            return content or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    return Handler


@contextmanager
def local_hub(folder, monkeypatch):
    """Yields the names of the files that have been downloaded."""
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    downloads = []
    with ThreadingHTTPServer(("127.0.0.1", 0), _handler(files, downloads)) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield downloads
        finally:
            server.shutdown()
