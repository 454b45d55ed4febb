import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

from huggingface_hub import constants

REVISION = "a" * 40


@contextmanager
def serving(folder, tmp_path, monkeypatch):
    """A hub on loopback that serves `.folder` under any name, until `.status` says otherwise."""
    state = SimpleNamespace(
        folder=folder, status=200, tree_status=None, downloaded=[], cache=tmp_path / "hub"
    )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            files = {
                p.relative_to(state.folder).as_posix(): p for p in state.folder.rglob("*") if p.is_file()
            }
            name = unquote(self.path.replace("/main/", f"/{REVISION}/").partition(f"/resolve/{REVISION}/")[2])
            if name:
                body = files[name].read_bytes()
                state.downloaded += [name] * (self.command == "GET")
            elif "/tree/" in self.path:  # the client lists files this way
                listed = [(name, path.stat().st_size) for name, path in files.items()]
                tree = [{"type": "file", "path": name, "size": size, "oid": name} for name, size in listed]
                body = json.dumps({} if state.tree_status else tree).encode()
            else:
                siblings = [{"rfilename": name, "size": path.stat().st_size} for name, path in files.items()]
                body = json.dumps({"id": "a/b", "sha": REVISION, "siblings": siblings}).encode()
            self.send_response(("/tree/" in self.path and state.tree_status) or state.status)
            self.send_header("X-Repo-Commit", REVISION)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(state.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        server.shutdown()
