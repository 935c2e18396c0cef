"""Running a job in one process for each rank, and stopping them together."""

import contextlib
import ctypes
import logging
import math
import multiprocessing
import multiprocessing.connection
import os
import platform
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from vgg_lab.launch import console
from vgg_lab.runs import signals
from vgg_lab.utils.errors import Interrupted, TimeLimitError, UserError

log = logging.getLogger(__name__)

STOP_TIMEOUT_SECONDS = 5


class RankError(Exception):
    """An unexpected error in another process. The message is its traceback."""


def export_slurm_ranks() -> None:
    """If srun started several tasks, export their ranks as torchrun's variables."""
    env = os.environ
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) == 1 or "LOCAL_RANK" in env:
        return
    from lightning.fabric.plugins.environments import SLURMEnvironment

    # The layout looks like "4(x2)", which is four tasks on each of two nodes.
    layout, task_count = env.get("SLURM_STEP_TASKS_PER_NODE", ""), int(env["SLURM_STEP_NUM_TASKS"])
    counts = {int(part.partition("(")[0]) for part in layout.split(",") if part}
    if len(counts) > 1:
        raise UserError(f"srun distributed the tasks unevenly ({layout}). Add --ntasks-per-node.")
    nodes = env.get("SLURM_STEP_NODELIST", "127.0.0.1")
    step = int(env.get("SLURM_JOB_ID", 0)) * 101 + int(env.get("SLURM_STEP_ID", 0))
    env.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
    env.setdefault("MASTER_PORT", str(15000 + step % 15000))  # other steps may share the node
    env.update(
        WORLD_SIZE=str(task_count),
        LOCAL_WORLD_SIZE=str(counts.pop() if counts else task_count // int(env["SLURM_NNODES"])),
        RANK=env["SLURM_PROCID"],
        LOCAL_RANK=env["SLURM_LOCALID"],
        GROUP_RANK=env["SLURM_NODEID"],
    )


def is_launched_externally() -> bool:
    """Return whether this process is already one rank of a job."""
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def keep_freed_memory() -> None:
    """Stop glibc from unmapping large freed blocks, which would page-fault again in each step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


def run_ranks(function: Callable[[], None], rank_count: int) -> None:
    """Run `function` in child processes, and re-raise the first exception among them.

    On Linux they are forked, so that they need not import torch. That is safe because this
    process has run no tensor operations.
    """
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    children: dict[Any, Any] = {}
    stop_signal = context.RawValue("i")  # the first stop signal, shared with the ranks

    def forward_signal(signal_number: int, frame: Any) -> None:
        stop_signal.value = stop_signal.value or signal_number
        for child in children.values():
            if child.exitcode is None:
                signals.send_stop_signal(child.pid)

    with signals.use_stop_handler(forward_signal):
        for env in _build_rank_environments(rank_count):
            reader, writer = context.Pipe(duplex=False)
            child = context.Process(target=_run_child, args=(function, env, writer, stop_signal))
            child.start()
            children[reader] = child
            writer.close()
        if stop_signal.value:
            forward_signal(stop_signal.value, None)
        failure = _join_children(children)
    if stop_signal.value:  # This takes precedence, so that a sweep does not start its next job.
        if isinstance(failure, UserError):
            log.error("Error: %s", failure)
        raise Interrupted(stop_signal.value)
    if failure is not None:
        raise failure


def _build_rank_environments(rank_count: int) -> list[dict[str, str]]:
    if rank_count == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GROUP_RANK": "0"}
    shared |= {"WORLD_SIZE": str(rank_count), "LOCAL_WORLD_SIZE": str(rank_count)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(rank_count)]


def _join_children(children: dict[Any, Any]) -> BaseException | None:
    """Wait for all children. Return the first failure, and kill the ranks that it would block."""
    failures: list[BaseException] = []
    pending, deadline = dict(children), math.inf
    while pending and time.monotonic() < deadline:
        multiprocessing.connection.wait(list(pending), timeout=0.5)
        for reader, child in list(pending.items()):
            if child.is_alive() and not reader.poll():
                continue
            del pending[reader]
            with contextlib.suppress(EOFError):
                if reader.poll():
                    failures += filter(None, [reader.recv()])
                    continue
            child.join()
            cause = "crashed."
            if child.exitcode == -9:
                cause = f"was killed, possibly by the OOM killer. {console.OUT_OF_MEMORY}"
            failures.append(UserError(f"A job process (exit code {child.exitcode}) {cause}"))
        if not all(isinstance(failure, Interrupted) for failure in failures):
            break
        if failures:  # The run is saved by now, but other ranks may be blocked on this one.
            deadline = min(deadline, time.monotonic() + STOP_TIMEOUT_SECONDS)
    for reader, child in children.items():
        child.join(timeout=0 if reader in pending else 10)
        child.kill()
        child.join()
    # The other ranks' lost connections are only a consequence.
    return min(failures, key=lambda failure: isinstance(failure, RankError), default=None)


def _run_child(
    function: Callable[[], None], env: dict[str, str], pipe: Any, stop_signal: Any
) -> None:
    os.environ.update(env)
    threading.Thread(target=_run_watchdog, args=(pipe, stop_signal), daemon=True).start()
    failure: BaseException | None = None
    try:
        signals.install_stop_handler(signals.raise_interrupted)
        if stop_signal.value:  # It arrived before the handler was installed.
            signals.raise_interrupted(stop_signal.value, None)
        function()
    except Interrupted as interrupted:
        failure = interrupted
    except BaseException as error:
        message = console.format_user_error(error)
        error_type = TimeLimitError if isinstance(error, TimeLimitError) else UserError
        failure = error_type(message) if message else RankError(traceback.format_exc())
        failure.add_note(traceback.format_exc())
    signals.install_stop_handler(lambda signal_number, frame: None)
    pipe.send(failure)


def _run_watchdog(pipe: Any, stop_signal: Any) -> None:
    """Exit if the parent dies, or if this rank has nothing to save and ignores a stop signal.

    Python runs no signal handler while a collective blocks, which it may do indefinitely.
    """
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
    parent, elapsed, poll_interval = multiprocessing.parent_process(), 0.0, 0.2
    while parent and os.getppid() == parent.pid and parent.is_alive():
        parent.join(poll_interval)
        is_overdue = stop_signal.value and not signals.is_saving_on_stop()
        elapsed = elapsed + poll_interval if is_overdue else 0
        if elapsed > STOP_TIMEOUT_SECONDS:
            pipe.send(Interrupted(stop_signal.value))
            break
    os._exit(1)
