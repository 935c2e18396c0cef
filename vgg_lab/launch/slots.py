"""Partitioning the cores and GPUs of a machine between parallel sweep jobs."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from vgg_lab.utils.errors import UserError


@dataclass(frozen=True)
class Slot:
    """One of `count` partitions of the machine."""

    index: int
    count: int

    def bind_resources(self, device_count: int) -> None:
        """Restrict this process to the slot's cores and GPUs."""
        from vgg_lab.utils.hardware import count_gpus

        if hasattr(os, "sched_setaffinity"):
            cores = sorted(os.sched_getaffinity(0))
            size = max(1, len(cores) // self.count)
            os.sched_setaffinity(0, (cores * self.count)[self.index * size :][:size])
        if gpu_count := count_gpus()["cuda"]:
            if device_count > gpu_count:
                raise UserError(
                    f"trainer.devices={device_count}, but this machine has {gpu_count} GPU(s)."
                )
            all_ids = ",".join(map(str, range(gpu_count)))
            ids = os.environ.get("CUDA_VISIBLE_DEVICES", all_ids).split(",")
            indices = range(self.index * device_count, (self.index + 1) * device_count)
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(ids[i % gpu_count] for i in indices)


@contextlib.contextmanager
def acquire_slot(sweep_path: Path, count: int) -> Iterator[Slot]:
    """Lock the first slot that no other job of the sweep has locked."""
    for index in itertools.cycle(range(count)):
        with contextlib.suppress(Timeout):
            lock = FileLock(sweep_path / f".slot{index}.lock").acquire(timeout=0.01)
            break
    with lock:
        yield Slot(index, count)
