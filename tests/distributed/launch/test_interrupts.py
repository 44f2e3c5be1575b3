"""A second signal ends a process whose main thread runs no signal handlers."""

import signal
import subprocess
import sys

PROGRAM = """
import ctypes, signal, sys, time
from graphfence.distributed.launch.interrupts import before_forced_exit, second_signal_exits

signal.signal(signal.SIGTERM, lambda *_: None)
say = lambda text: print(text, flush=True)
with second_signal_exits(grace=0.05) as start_again, before_forced_exit(say):
    # Signals that were dealt with are not counted.
    for _ in range(3):
        signal.raise_signal(signal.SIGTERM)
        start_again()
    signal.raise_signal(signal.SIGTERM)
    time.sleep(0.2)
    say("alive")
    # Like a collective, a second lock of a mutex blocks in C, where no signal interrupts it.
    mutex = ctypes.create_string_buffer(128)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)
"""


def test_a_second_signal_ends_a_blocked_process():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PROGRAM], **pipes) as process:
        try:
            assert process.stdout.readline() == "alive\n"
            process.send_signal(signal.SIGTERM)
            said = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 128 + signal.SIGTERM
    assert said == ("stopped by a second signal\n", "error: stopped by a second signal\n")
