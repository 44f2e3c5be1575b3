"""The hub's refusals, from a stand-in on the loopback interface."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from checkpoints import SMOL
from huggingface_hub import constants, hf_api

from graphfence import LLM, InputError
from graphfence.inference.checkpoints.checkpoint import find_weights, open_checkpoint


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.end_headers()

    def log_message(self, *_):
        pass


def use_hub(monkeypatch, port):
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setattr(hf_api.api, "endpoint", constants.ENDPOINT)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("maker/gated", "is gated: accept its terms"),
        ("maker/missing", "the hub answered 404"),
        ("./no/such/folder", "is not a folder, a hub id or random:NAME"),
        ("random:huge", "use random:micro"),
        (__file__, "is a file: give the folder"),
    ],
)
def test_a_model_that_cannot_be_had(model, words, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        use_hub(monkeypatch, server.server_port)
        with pytest.raises(InputError, match=words):
            LLM(model)
        server.shutdown()


def test_with_no_network_a_cached_model_opens_and_another_is_refused(monkeypatch):
    online = find_weights(open_checkpoint(SMOL))
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        use_hub(monkeypatch, not_listening.getsockname()[1])
        assert find_weights(open_checkpoint(SMOL)) == online
        with pytest.raises(InputError, match="not in the cache"):
            LLM("maker/model")
