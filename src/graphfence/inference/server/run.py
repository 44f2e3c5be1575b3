"""Runs a server: it listens, loads the model, serves, and drains its requests at the end.

The engine runs on the main thread, where a signal can interrupt loading. uvicorn runs on another.
"""

import gc
import ipaddress
import logging
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import uvicorn

from graphfence.distributed.launch.interrupts import STOP_SIGNALS, before_forced_exit
from graphfence.errors import GraphfenceError, InputError, one_line
from graphfence.inference.engine.engine import Engine
from graphfence.inference.server.app import make_app
from graphfence.inference.server.guards import Access, guarded
from graphfence.inference.server.relay import Relay
from graphfence.inference.server.served import ServedModel

# How long a client may take none of its answer before it loses its places in the queue.
_STALL_SECONDS = 60
# While draining, how long clients have to read what has been generated.
_READ_SECONDS = 10
# How long the HTTP thread gets to send a failure to its clients.
_FAILURE_SECONDS = 2
# Longer than clients and proxies keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 75
# Python's default of 5 ms is a whole step, which the engine would spend waiting for the GIL.
_SWITCH_SECONDS = 0.0005
_STOPPED = "the server was stopped"


def listen(access: Access, port: int, stall_seconds: float = _STALL_SECONDS) -> socket.socket:
    """Opens the port. A client that takes none of its answer for `stall_seconds` is dropped."""
    host = access.host
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # Clients of `localhost` try IPv4 if they try nothing else.
        family, *_, address = min(found, key=lambda each: each[0])
        if access.local_only and not ipaddress.ip_address(address[0]).is_loopback:
            raise InputError(
                f"anyone who can reach {host} could use this server: "
                "set GRAPHFENCE_API_KEY, or pass --allow-anonymous"
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = (getattr(error, "strerror", None) or str(error)).partition(" (")[0]
        raise InputError(
            f"cannot listen on {host} port {port}: {reason}. Choose another --port or --host"
        ) from error
    # Connections inherit these options. Without the first, each token would wait for the
    # acknowledgement of the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if sys.platform == "linux":
        # Only the kernel can tell a slow reader from one that has stopped, behind its buffers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(stall_seconds * 1000))
    return listener


class Server:
    """Answers on `listener` from the start, with 503 until `run` has a warm engine."""

    def __init__(
        self, model: ServedModel, listener: socket.socket, access: Access, max_queue: int
    ) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.relay = Relay(max_queue)
        config = uvicorn.Config(
            guarded(make_app(model, self.relay), access),
            # Unlike uvloop, asyncio releases the GIL at every write, which lets the engine run.
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            backlog=max(max_queue, 2048),
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._http = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._http.run, args=([listener],), daemon=True)
        self._aborted = False
        self._thread.start()

    def stop(self) -> None:
        """The first call lets open requests finish, and the second fails them."""
        self._aborted = self.relay.draining
        self.relay.draining = self._http.should_exit = True
        if self._aborted:
            # The engine's thread may be waiting for a rank, and not get to this.
            self.relay.fail(_STOPPED)

    def fail(self, reason: str) -> None:
        """Fails the open requests, and closes the port. Any thread may call it."""
        self.relay.fail(reason)
        self._http.should_exit = True
        self._thread.join(_FAILURE_SECONDS)

    def run(self, engine: Engine) -> None:
        """Steps the engine until the server has drained, or raises what the engine raised."""
        self.relay.engine = engine
        reason = _STOPPED
        try:
            active_at = time.monotonic()
            while self._thread.is_alive() and not self._aborted:
                if self.relay.turn() or not self.relay.draining:
                    active_at = time.monotonic()
                elif time.monotonic() - active_at > _READ_SECONDS:
                    break
            if not self.relay.draining:
                raise GraphfenceError("the HTTP server has stopped")
        except Exception as error:
            reason = f"the engine was lost: {one_line(error)}"
            raise
        finally:
            self.fail(reason)


def serve(server: Server, start: Callable[[], Engine], ready: Callable[[], None]) -> None:
    """Loads the engine and serves until a signal. It changes settings of the whole process."""
    # A connection is an open file, and the usual soft limit is below the queue's.
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with before_forced_exit(server.fail), closing(start()) as engine:
        engine.warm_up()
        # A full collection would walk all of PyTorch's objects, and every stream would wait.
        gc.collect()
        gc.freeze()
        sys.setswitchinterval(_SWITCH_SECONDS)
        with _on_signals(server.stop):
            server.relay.engine = engine
            ready()
            # Progress messages are of use only during start-up.
            logging.getLogger("graphfence").setLevel(logging.WARNING)
            server.run(engine)


@contextmanager
def _on_signals(action: Callable[[], None]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda *_: action()) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
