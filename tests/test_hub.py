"""The real client, against a small stand-in for the hub."""

import ntpath
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import PureWindowsPath

import pytest
from huggingface_hub import constants

from rewardcli import InputError, ModelError, hub
from rewardcli.models.loading import open_model

COMMIT, CONTENT = "c" * 40, b"{}"


@pytest.fixture
def asked(tmp_path, monkeypatch):
    """The paths that the server was asked for. It has config.json, except in a gated repository."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            paths.append(self.path)
            status = 403 if "gated" in self.path else 200 if "config" in self.path else 404
            self.send_response(status)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", '"abc"')
            self.send_header("Content-Length", str(len(CONTENT)))
            if status != 200:
                self.send_header("X-Error-Code", "GatedRepo" if status == 403 else "EntryNotFound")
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(CONTENT)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield paths
        server.shutdown()


def test_neither_a_file_nor_its_absence_is_asked_about_twice(asked):
    for _ in range(2):
        asked.clear()
        config = hub.fetch("owner/model", "config.json")
        assert (config.read_bytes(), hub.revision_of("owner/model", config)) == (CONTENT, COMMIT)
        assert hub.fetch("owner/model", "tokenizer.json") is None
    assert asked == []


def test_a_hub_name_survives_a_windows_path(asked, monkeypatch):
    monkeypatch.setattr(hub, "os", ntpath)
    name = str(PureWindowsPath("owner/model"))
    assert hub.is_hub_name(name)
    assert hub.anchored(name) == "owner/model"
    assert hub.fetch(name, "config.json").read_bytes() == CONTENT
    assert asked[0].startswith("/owner/model/")
    with pytest.raises(ModelError, match=r"^owner/model: its setting vocab_size"):
        open_model(name)


def test_a_gated_model_is_named_with_the_way_in(asked):
    with pytest.raises(InputError, match=r"(?s)it is a gated model.*HF_TOKEN"):
        open_model("owner/gated")


def test_a_refusal_is_not_taken_for_absence(asked):
    with pytest.raises(InputError, match="403"):
        hub.fetch("owner/gated", "config.json")
