"""The errors that graphfence raises, each with the exit code of the command line."""


class GraphfenceError(Exception):
    """No result could be had. The base of all our errors."""

    exit_code = 3


class InputError(GraphfenceError, ValueError):
    """A mistake of the user's. The message gives the value and the remedy."""

    exit_code = 2
    # If a prompt of a batch failed as it ran: each prompt's output, or None for such a one.
    outputs: list | None = None


class RankError(GraphfenceError):
    """A rank died. The message names the one that failed first."""


def one_line(value: object, limit: int = 300) -> str:
    """Another library's error, or a user's value, as part of a message. A long one is cut."""
    text = " ".join(str(value).split())
    return text if len(text) <= limit else f"{text[: limit * 2 // 3]} ... {text[-limit // 4 :]}"
