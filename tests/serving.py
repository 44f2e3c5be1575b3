"""Servers for the tests: the real command, or the HTTP layer over an engine that reads a script."""

import json
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from prometheus_client.parser import text_string_to_metric_families

from graphfence.inference.engine.statistics import Statistics
from graphfence.inference.server.guards import Access
from graphfence.inference.server.run import Server, listen

KEY = "sk-not-a-secret"
WITH_KEY = Access(api_key=KEY)


def client_of(url, key=KEY):
    import openai

    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def anthropic_client_of(url, key=KEY):
    # Importing it takes a second, which most users of this file can spare.
    import anthropic

    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)


def post(url, body, headers=None):
    """The status, and the JSON body or the data of each server-sent event."""
    headers = {"authorization": f"Bearer {KEY}"} if headers is None else headers
    try:
        response = urlopen(Request(url, json.dumps(body).encode(), headers))
    except HTTPError as refusal:
        response = refusal
    with response:
        if response.headers["content-type"] != "text/event-stream":
            return response.status, json.load(response)
        named = re.findall(r"event: (.*)\ndata: (.*)\n\n", response.read().decode())
    events = [json.loads(data) for _, data in named]
    assert [name for name, _ in named] == [event["type"] for event in events]
    return response.status, events


def metrics_of(url):
    with urlopen(f"{url}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return {"".join([each.name, *each.labels.values()]): each.value for each in samples}


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def served(*arguments, launcher=()):
    """The process, with its `url` and what it `said` until it was ready."""
    command = [sys.executable, *launcher, "-m", "graphfence", "serve", "--port", "0", *arguments]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            process.said = ""
            while not (ready := re.search(r"serving \S+ at (\S+)/v1", process.said)):
                line = process.stderr.readline()
                assert line, process.said
                process.said += line
            process.url = ready[1]
            yield process
        finally:
            process.kill()


class ScriptedEngine:
    """Every generation gets `script` a token a step, and then waits. An exception fails it."""

    def __init__(self):
        self.script, self.open, self.seen, self.lost = [], [], [], None

    def submit(self, generation):
        self.seen.append(generation)
        self.open.append(generation)

    def cancel(self, generation):
        generation.fail(RuntimeError("cancelled"))

    @property
    def busy(self):
        return bool(self._movable())

    def _movable(self):
        return [each for each in self.open if each.done or len(each.token_ids) < len(self.script)]

    def step(self):
        changed = self._movable()
        for generation in changed:
            if generation.done:
                self.open.remove(generation)
            elif isinstance(token := self.script[len(generation.token_ids)], Exception):
                generation.fail(token)
            else:
                generation.add(token, -0.5, [(token, -0.5)] * 20)
        return changed

    def check(self):
        if self.lost is not None:
            raise self.lost

    def statistics(self):
        return Statistics(running=len(self.open), cache_tokens=2**20)


@contextmanager
def scripted(model, max_queue=64, access=WITH_KEY, stall_seconds=60):
    """The server, with its `engine` and a `client`."""
    server = Server(model, listen(access, 0, stall_seconds), access, max_queue)
    server.engine = server.relay.engine = ScriptedEngine()
    server.client = client_of(server.url)
    stepping = threading.Thread(target=server.run, args=(server.engine,))
    stepping.start()
    try:
        yield server
    finally:
        server.stop()
        server.stop()
        stepping.join()
