"""`vgg_lab.run`: the commands, called from Python."""

import codecs
import os
import re
import sys
import tempfile
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import IO, Any

from vgg_lab.cli import COMMANDS
from vgg_lab.runs.directory import OUTPUT_PATH_VARIABLE, RunDirectory, find_runs
from vgg_lab.runs.progress import SHOW_BARS_VARIABLE
from vgg_lab.runs.signals import send_stop_signal
from vgg_lab.utils.errors import UserError, require_choice


@dataclass
class Run:
    """The output of a command.

    Args:
        folder: Its output directory. None for summary and doctor, which only print.
        result: The contents of that directory's result.json. Empty for a sweep and a report.
        jobs: A sweep's runs.
    """

    folder: Path | None
    result: dict[str, Any] = field(default_factory=dict, repr=False)
    jobs: list["Run"] = field(default_factory=list, repr=False)


def run(command: str, *arguments: str | os.PathLike[str]) -> Run:
    """Run a command as on the command line, show its output, and wait for it.

    It runs in a subprocess, so that it can start ranks and does not affect this process's threads,
    seeds or GPU memory. On an interrupt, a training run saves and prints how to resume.

    Args:
        command: Such as "train" or "report".
        *arguments: The command-line arguments, such as "seed=1" or "-m", without
            the quotes that a shell would need.

    Raises:
        UserError: If the command fails. It has the command's error message.
    """
    require_choice("command", command, COMMANDS)
    argv = [os.fspath(argument) for argument in arguments]
    if any(re.search(r"_target_\s*[=:]\s*['\"]?__main__\.", argument) for argument in argv):
        raise UserError(
            "A run cannot import a class from this notebook or script. Put it in a file, as the "
            "cell magic `%%writefile my_ideas.py` does, and name it my_ideas.YourClass."
        )
    with tempfile.TemporaryDirectory() as temporary_directory:
        path_file = Path(temporary_directory, "output_path")
        _run_subprocess([sys.executable, "-m", f"vgg_lab.{command}", *argv], path_file)
        if not path_file.exists():
            return Run(None)
        directory = Path(os.fsdecode(path_file.read_bytes()))
    jobs = find_runs(directory) if {"-m", "--multirun"} & set(argv) else []
    result = {} if command == "report" else RunDirectory(directory).read_result()
    return Run(directory, result, [Run(job.path, job.read_result()) for job in jobs])


def _run_subprocess(argv: list[str], path_file: Path) -> None:
    """Run a process to completion. The first interrupt requests a stop, and a second kills it."""
    environment = os.environ | {
        OUTPUT_PATH_VARIABLE: str(path_file),
        SHOW_BARS_VARIABLE: "1" if "ipykernel" in sys.modules or sys.stderr.isatty() else "",
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "PYTHONIOENCODING": "utf-8",
        "PYTHONUNBUFFERED": "1",
    }
    environment.pop("MPLBACKEND", None)  # Jupyter's, which the subprocess may be unable to load
    tail: deque[str] = deque(maxlen=201)
    with Popen(argv, stdout=PIPE, stderr=STDOUT, env=environment) as process:
        assert process.stdout is not None
        try:
            _forward_output(process.stdout, tail)
        except KeyboardInterrupt:
            send_stop_signal(process.pid)
            try:
                _forward_output(process.stdout, tail)
            except KeyboardInterrupt:
                process.kill()
            raise KeyboardInterrupt from None
    if process.returncode:
        text = "".join(tail).rstrip()
        is_user_error = "Traceback" not in text and "Error: " in text
        message = text.rpartition("Error: " if is_user_error else "\n")[2]
        raise UserError(message or f"The command exited with code {process.returncode}.")


def _forward_output(stream: IO[bytes], tail: deque[str]) -> None:
    """Copy `stream` to `tail` and to `sys.stdout`, which is all that a notebook shows."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    while data := os.read(stream.fileno(), 65536):
        tail.append(decoder.decode(data))
        print(tail[-1], end="", flush=True)
