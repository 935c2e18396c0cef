"""The command, software versions and hardware that a run records."""

import datetime
import functools
import importlib.metadata
import platform
import subprocess
from pathlib import Path
from typing import Any

import vgg_lab

_PACKAGES = ("torch", "torchvision", "lightning", "hydra-core", "torchmetrics", "pillow")


@functools.cache
def get_environment() -> dict[str, Any]:
    """Return the versions, the commit and the platform, as result.json stores them."""
    versions = {"vgg-lab": vgg_lab.__version__, "python": platform.python_version()}
    return {
        "versions": versions | {name: importlib.metadata.version(name) for name in _PACKAGES},
        "git_commit": _get_git_commit(),
        "platform": platform.platform(),
        "cpu": get_cpu_name(),
    }


def collect_provenance(command: str, hardware: str) -> dict[str, Any]:
    started = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
    return {"command": command, "started": started, "hardware": hardware, **get_environment()}


def get_cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, None) or platform.processor()


def _get_git_commit() -> str | None:
    """Return the commit of the working directory, with "-dirty" if it has uncommitted changes."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return process.stdout.strip() or None
