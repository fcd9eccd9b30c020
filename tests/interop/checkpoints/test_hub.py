"""The hub's own client, on a repository that is served from memory."""

import functools
import hashlib
import http.server
import io
import json
import logging
import threading

import pytest
import torch
from huggingface_hub import constants, file_download, snapshot_download

import interop

COMMIT = "a" * 40


class Repository(http.server.BaseHTTPRequestHandler):
    """A file that is empty claims a byte, and its connection then breaks."""

    def do_HEAD(self):
        files, headers = self.server.files, {"X-Repo-Commit": COMMIT}
        if "/resolve/" in self.path:
            body = files[self.path.rpartition("/")[2]]
            headers["ETag"] = hashlib.sha256(body).hexdigest()
        elif "/tree/" in self.path:
            tree = [{"type": "file", "path": x, "size": len(files[x]), "oid": x} for x in files]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "owner/name", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        for header in (headers | {"Content-Length": len(body) or 1}).items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def files(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Repository) as server:
        server.files, endpoint = {}, f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(
            snapshot_download, endpoint=endpoint, cache_dir=tmp_path, token=False
        )
        monkeypatch.setattr("huggingface_hub.snapshot_download", download)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(file_download.time, "sleep", lambda seconds: None)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.files
        server.shutdown()


def test_weights_under_a_later_name_are_found_without_a_warning(files, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    torch.save({"w": torch.ones(2)}, saved := io.BytesIO())
    files |= {"config.json": b"{}", "pytorch_model.bin": saved.getvalue()}
    assert interop.read_checkpoint("owner/name")["w"].read().tolist() == [1, 1]
    assert "No files matched" not in caplog.text


def test_a_repository_with_no_known_file_is_named(files):
    files["notes.txt"] = b"mine"
    with pytest.raises(FileNotFoundError, match="owner/name has neither"):
        interop.read_checkpoint("owner/name")


def test_a_broken_download_is_named(files):
    files |= {"config.json": b"{}", "model.safetensors": b""}
    with pytest.raises(OSError, match="Hub did not provide it: peer closed"):
        interop.read_checkpoint("owner/name")
