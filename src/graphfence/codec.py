"""Our frozen records as JSON. Nothing but the classes named to a codec can come out of it."""

import json
from collections.abc import Iterable
from typing import Any

_ATOMS = frozenset([str, int, float, bool, type(None)])


class Codec:
    """Takes named tuples and slotted dataclasses whose sequences are all tuples."""

    def __init__(self, classes: Iterable[type]) -> None:
        self._classes = {cls.__name__: cls for cls in classes}

    def dumps(self, value: object) -> str:
        return json.dumps(_plain(value), separators=(",", ":"))

    def loads(self, text: str | bytes) -> Any:
        return self._built(json.loads(text))

    def _built(self, plain: Any) -> Any:
        if isinstance(plain, list):
            return tuple(map(self._built, plain))
        if isinstance(plain, dict):
            ((name, fields),) = plain.items()
            if name == "bytes":
                return bytes.fromhex(fields)
            return self._classes[name](*map(self._built, fields))
        return plain


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    is_record = type(value) is not tuple
    items = [getattr(value, name) for name in value.__match_args__] if is_record else value
    # Most items are atoms, and a rank writes a record for each launch.
    plain = [item if type(item) in _ATOMS else _plain(item) for item in items]
    return {type(value).__name__: plain} if is_record else plain
