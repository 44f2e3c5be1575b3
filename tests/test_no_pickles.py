"""A store, and Gloo's sockets, are open to every local user, and a pickle can run code."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
UNPICKLES = re.compile(
    r"pickle\.(loads?|Unpickler)\b|(?<!safetensors\.)torch\.load\("
    r"|(gather|broadcast|scatter|send|recv)_object(_list)?\(|(connection|conn)\.recv\("
)
# Each reads from a folder that only its user can open, or from a connection that has shown a key.
PRIVATE = {"wire.py", "rank.py", "rank_pool.py"}


def test_only_private_channels_are_unpickled():
    files = [
        path for top in ("src", "benchmarks", "examples") for path in (ROOT / top).rglob("*.py")
    ]
    for path in [*files, ROOT / "tests" / "rank_pool.py"]:
        for line in path.read_text().splitlines():
            if UNPICKLES.search(line):
                assert path.name in PRIVATE and "store" not in line, f"{path}: {line}"
