"""Who gets into the server: keys, hosts, web pages, and clients that stop reading."""

import json
import socket
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from commands import run_in_process
from serving import KEY, metrics_of, scripted, wait_for

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.server.guards import Access, parse_origin
from graphfence.inference.server.run import listen
from graphfence.inference.server.served import served_model
from graphfence.inference.text.tokenizer import open_tokenizer

BODY = json.dumps({"prompt": "a", "max_tokens": 1})
BEARER = {"authorization": f"Bearer {KEY}"}
PAGE = "https://page.example"


@pytest.fixture(scope="module")
def model():
    checkpoint = open_checkpoint("random:micro")
    return served_model(checkpoint, open_tokenizer(checkpoint), "micro")


@contextmanager
def serving(model, **access):
    with scripted(model, access=Access(**access)) as server:
        server.engine.script = [65]
        yield server


def address(server):
    return server.url.removeprefix("http://")


def status(server, headers, path="/v1/completions", body=BODY):
    with closing(HTTPConnection(address(server))) as connection:
        connection.request("POST" if body else "GET", path, body, headers)
        return connection.getresponse().status


def test_a_keyless_server_refuses_foreign_origins_and_hosts_on_every_route(model):
    foreign = [
        {"origin": PAGE, "content-type": "text/plain"},
        {"origin": "null"},
        {"origin": "http://localhost:1"},
        {"host": "page.example:8000"},
        {"host": "page.example:8000", "origin": "http://page.example:8000"},
        {"host": "localhost.page.example"},
        {"host": "127.0.0.1.page.example"},
    ]
    with serving(model) as server:
        for headers in foreign:
            assert status(server, headers) == 403, headers
            for path in ("/v1/models", "/metrics", "/health", "/not/yet/a/route"):
                assert status(server, headers, path, body=None) == 403, (headers, path)
        assert not server.engine.seen
        for host in ("localhost", "LocalHost:80", "[::1]:8000", "[::1]", "127.0.0.2:1"):
            assert status(server, {"host": host}) == 200, host
        assert status(server, {"origin": server.url}) == 200


def test_a_key_guards_every_route_but_health_and_metrics(model):
    with serving(model, api_key=KEY) as server:
        for headers in ({}, {"x-api-key": ""}, {"x-api-key": "no"}, {"authorization": KEY}):
            assert status(server, headers) == status(server, headers, "/not/yet/a/route") == 401
        for headers in (
            BEARER,
            {"x-api-key": KEY},
            {**BEARER, "host": "a.example", "origin": PAGE},
        ):
            assert status(server, headers) == 200
        for path in ("/health", "/metrics"):
            assert status(server, {"host": "proxy.example"}, path, body=None) == 200


def test_an_anonymous_server_answers_to_any_name_but_not_to_a_page(model):
    with serving(model, allow_anonymous=True) as server:
        assert status(server, {"host": "proxy.example"}) == 200
        assert status(server, {"host": "page.example", "origin": "http://page.example"}) == 403


class EmptyPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()


FETCH = """async ([url, options]) => {
    try {
        const response = await fetch(url + "/v1/completions", {method: "POST", ...options});
        return [response.status, await response.text()];
    } catch (error) {
        return ["blocked", ""];
    }
}"""


def test_in_a_browser_only_an_allowed_page_drives_the_server(model, browser):
    with ThreadingHTTPServer(("127.0.0.1", 0), EmptyPage) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        origin, page = f"http://127.0.0.1:{site.server_port}", browser.new_page()
        page.goto(origin)
        site.shutdown()

    def fetch(server, body=BODY, **options):
        return page.evaluate(FETCH, [server.url, {"body": body, **options}])

    as_json = {"content-type": "application/json", "x-client-version": "1"}
    for origins in ((), (PAGE,)):
        with serving(model, origins=origins) as server:
            assert fetch(server, headers=as_json)[0] == "blocked"
            # This one needs no preflight, so it reaches the server.
            fetch(server, mode="no-cors")
            assert not server.engine.seen
    with serving(model, origins=(origin,), api_key=KEY) as server:
        assert fetch(server, headers=as_json)[0] == 401
        streamed = json.dumps({"prompt": "a", "max_tokens": 1, "stream": True})
        code, events = fetch(server, streamed, headers={**as_json, **BEARER})
        assert code == 200 and events.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("http://LocalHost:3000/", "http://localhost:3000"),
        ("https://ui.example:443", "https://ui.example"),
        ("http://[::1]:8080", "http://[::1]:8080"),
        ("app://notes", "app://notes"),
    ],
)
def test_an_origin_is_spelled_as_a_browser_sends_it(typed, sent):
    assert parse_origin(typed) == sent


@pytest.mark.parametrize(
    ("variable", "options", "said"),
    [
        ("", [], "GRAPHFENCE_API_KEY is empty"),
        ("", ["--allow-anonymous"], "GRAPHFENCE_API_KEY is empty"),
        (" \n", [], "key is empty"),
        (None, ["--api-key", ""], "key is empty"),
        (None, ["--host", "0.0.0.0"], "--allow-anonymous"),
        (None, ["--allow-origin", "localhost:3000"], "not an origin"),
        (None, ["--allow-origin", "http://localhost/chat"], "not an origin"),
    ],
)
def test_an_open_door_is_refused_before_the_model_is_opened(
    monkeypatch, capsys, variable, options, said
):
    monkeypatch.delenv("GRAPHFENCE_API_KEY", raising=False)
    if variable is not None:
        monkeypatch.setenv("GRAPHFENCE_API_KEY", variable)
    assert run_in_process("serve", "no/such-model", "--port", 0, *options) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line


def test_other_machines_are_let_in_with_a_key_or_on_request(monkeypatch):
    # Nothing is bound.
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: socket.socket())
    listen(Access("0.0.0.0", api_key=KEY), 0).close()
    listen(Access("0.0.0.0", allow_anonymous=True), 0).close()
    with pytest.raises(InputError):
        listen(Access("::"), 0)


def test_a_client_that_stops_reading_loses_its_places_in_the_queue(model):
    body = {"prompt": "a", "n": 4, "max_tokens": 400, "logprobs": 20, "stream": True}
    with scripted(model, max_queue=4, access=Access(), stall_seconds=0.3) as server:
        # The script ends before `max_tokens`, so the request cannot end by itself.
        server.engine.script = [65] * 399
        with closing(HTTPConnection(address(server))) as stalled:
            stalled.sock = socket.socket()
            stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
            stalled.sock.connect((stalled.host, stalled.port))
            stalled.request("POST", "/v1/completions", json.dumps(body))
            wait_for(lambda: metrics_of(server.url).get("graphfence_requests_total499"))
            assert status(server, {}) == 200
