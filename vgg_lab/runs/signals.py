"""Graceful shutdown on Ctrl-C, SIGTERM and SLURM's time-limit signal."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

from vgg_lab.utils.errors import Interrupted

# submitit has SLURM send SIGUSR2 before a job's time runs out.
STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)
]


def send_stop_signal(process_id: int) -> None:
    """Tell a child process to save and then stop.

    On Windows any signal would kill it before it saves, and Ctrl-C already reaches every process.
    """
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError):
            os.kill(process_id, signal.SIGTERM)


def install_stop_handler(handler: Callable[[int, Any], None]) -> dict[int, Any]:
    """Install a handler for every stop signal. Return the previous handlers."""
    return {number: signal.signal(number, handler) for number in STOP_SIGNALS}


def restore_handlers(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


@contextlib.contextmanager
def use_stop_handler(handler: Callable[[int, Any], None]) -> Iterator[None]:
    previous = install_stop_handler(handler)
    try:
        yield
    finally:
        restore_handlers(previous)


def get_pending_signal() -> int:
    """Return the number of a stop signal that was received but not yet handled, or 0."""
    return getattr(signal.getsignal(signal.SIGINT), "signal_number", 0)


def is_saving_on_stop() -> bool:
    """Return whether this process saves a checkpoint before it stops, which may be slow."""
    return getattr(signal.getsignal(signal.SIGTERM), "saves_checkpoint", False)


def raise_interrupted(signal_number: int, frame: Any) -> None:
    """Raise `Interrupted`, and record the signal in case a finalizer swallows the exception."""
    install_stop_handler(DeferredStopHandler(signal_number))
    raise Interrupted(signal_number)


class DeferredStopHandler:
    """A handler that records the signal for later polling. A second Ctrl-C raises immediately."""

    def __init__(self, signal_number: int = 0, saves_checkpoint: bool = False) -> None:
        self.signal_number, self.saves_checkpoint = signal_number, saves_checkpoint
        self._received_sigint = False

    def __call__(self, signal_number: int, frame: Any) -> None:
        if signal_number == signal.SIGINT and self._received_sigint:
            raise_interrupted(signal_number, frame)
        self._received_sigint |= signal_number == signal.SIGINT
        self.signal_number = self.signal_number or signal_number
