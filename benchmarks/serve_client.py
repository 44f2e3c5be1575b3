"""What the server's benchmarks share: starting a server, and reading its streams and metrics."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from urllib.request import urlopen

import aiohttp


@contextmanager
def serving(*command: str, **popen) -> Iterator[tuple[str, subprocess.Popen]]:
    """Runs `python COMMAND` on a free port, and yields its address once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    where = ["--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([sys.executable, *command, *where], **popen) as server:
        try:
            while not _is_healthy(url):
                if server.poll() is not None:
                    sys.exit(f"the server exited with {server.returncode}")
                time.sleep(0.25)
            yield url, server
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(15)
            server.kill()


def session(url: str) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout())


async def events(response: aiohttp.ClientResponse) -> AsyncIterator[dict]:
    if response.status != 200:
        raise RuntimeError(f"{response.status}: {await response.text()}")
    rest = b""
    async for data in response.content.iter_any():
        *whole, rest = (rest + data).split(b"\n\n")
        for line in whole:
            if line != b"data: [DONE]":
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise RuntimeError(event["error"])
                yield event


def metrics(url: str) -> dict[str, float]:
    with urlopen(f"{url}/metrics") as page:
        lines = [line.rpartition(" ") for line in page.read().decode().splitlines()]
    return {
        name.removeprefix("graphfence_"): float(value)
        for name, _, value in lines
        if not name.startswith("#")
    }


def _is_healthy(url: str) -> bool:
    with suppress(OSError), urlopen(f"{url}/health"):
        return True
    return False
