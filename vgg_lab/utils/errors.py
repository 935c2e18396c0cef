"""Errors that are reported without a traceback, and helpers for their messages."""

import difflib
import importlib
import shlex
import sys
from collections.abc import Collection, Iterable
from types import ModuleType


class UserError(ValueError):
    """The command, the config or an input file is invalid."""


class UnknownKeyError(UserError):
    """A config key that the schema does not define."""

    def __init__(self, key: str) -> None:
        super().__init__(f"There is no key {key}.")
        self.key = key


class TrainingDivergedError(UserError):
    """The loss or the weights are no longer finite. The message suggests remedies."""


class TrainingStalledError(UserError):
    """The model is not learning. The message has diagnostics and remedies."""


class TimeLimitError(UserError):
    """`trainer.max_time` ended a run before its last step. The run is saved."""


class Interrupted(BaseException):
    """A stop signal was received. Like KeyboardInterrupt, it bypasses `except Exception`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def is_out_of_memory(error: BaseException) -> bool:
    """Detect allocation failures, which on CPU and MPS are RuntimeErrors with a known message."""
    markers = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc")
    has_marker = not isinstance(error, UserError) and any(text in str(error) for text in markers)
    return has_marker or type(error).__name__.endswith("MemoryError")


def suggest_match(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence that suggests the candidate closest to `name`, or an empty string."""
    candidates = list(candidates)
    matches = difflib.get_close_matches(name, candidates, n=1)
    matches = matches or [other for other in candidates if other.endswith((f".{name}", f"_{name}"))]
    return f" Did you mean {matches[0]}?" if matches else ""


def format_names(items: Collection[object], limit: int = 8) -> str:
    """Join the first `limit` items, followed by the number of remaining ones."""
    text = ", ".join(str(item) for item in list(items)[:limit])
    return text if len(items) <= limit else f"{text} and {len(items) - limit:,} more"


def require_choice(key: str, value: object, choices: Collection[str]) -> None:
    """Raise `UserError` unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        hint = suggest_match(str(value), choices)
        raise UserError(f"{key}={value} is not one of: {format_names(choices, 60)}.{hint}")


def require_number(
    key: str, value: object, low: float, high: float = float("inf"), *, integer: bool = False
) -> None:
    """Raise `UserError` unless `value` is a number in [low, high]."""
    is_number = isinstance(value, int) or (isinstance(value, float) and not integer)
    if isinstance(value, bool) or not is_number or not low <= value <= high:  # type: ignore[operator]
        expected_type = "an integer" if integer else "a number"
        bounds = f"of at least {low}" if high == float("inf") else f"from {low} to {high}"
        raise UserError(f"{key}={value} must be {expected_type} {bounds}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise `UserError` with the install command."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name in ("onnxruntime", "h5py") and sys.version_info >= (3, 15):
            raise UserError(
                f"This needs {error.name}, which has no build for Python 3.15. Install "
                f"vgg-lab[{extra}] on Python 3.14."
            ) from None
        raise UserError(f"This needs {error.name}. {format_install_hint(extra)}") from None


def format_command(command: str, *argv: str) -> str:
    """Return a vgg_lab command line, quoted for a shell."""
    return f"python -m vgg_lab.{command} {shlex.join(argv)}".strip()


def format_install_hint(extra: str) -> str:
    return "Run: " + shlex.join([sys.executable, "-m", "pip", "install", f"vgg-lab[{extra}]"])
