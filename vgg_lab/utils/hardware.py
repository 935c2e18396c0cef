"""Choosing devices, precision and threads for this machine."""

import contextlib
import ctypes
import os
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
from torch.utils._pytree import tree_all_only

from vgg_lab.utils.errors import UserError, require_choice

_HALF_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_PRECISION_ALIASES = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}


@dataclass(frozen=True)
class Hardware:
    """The devices and the precision of one job. `choose_hardware` creates it."""

    accelerator: str  # cpu, cuda or mps
    indices: tuple[int, ...]  # one for each process on this node
    precision: str

    @property
    def devices(self) -> list[torch.device]:
        """The device of each process on this node."""
        if is_discrete(self.accelerator):
            return [torch.device(self.accelerator, index) for index in self.indices]
        return [torch.device(self.accelerator)] * len(self.indices)

    @property
    def device(self) -> torch.device:
        """This process's device."""
        return self.devices[int(os.environ.get("LOCAL_RANK", 0)) % len(self.indices)]

    @property
    def backend(self) -> str:
        """The distributed backend. Windows has no NCCL."""
        has_nccl = self.accelerator == "cuda" and torch.distributed.is_nccl_available()
        return "nccl" if has_nccl else "gloo"

    def init_process_group(self) -> None:
        """Join the other ranks, in a command that Lightning does not run."""
        if is_discrete(self.accelerator):
            torch.get_device_module(self.device).set_device(self.device)
        torch.distributed.init_process_group(self.backend)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.precision not in _HALF_TYPES:
            return contextlib.nullcontext()
        return torch.autocast(self.accelerator, _HALF_TYPES[self.precision])

    def run_with_fp32_fallback[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function in the chosen precision, and again in fp32 if that overflows.

        Args:
            function: Returns a tensor, or a tuple, list or dictionary that holds tensors.
            arguments: Its positional arguments.
        """
        for hardware in dict.fromkeys([self, replace(self, precision="32-true")]):
            with hardware.autocast():
                result = function(*arguments)
            if tree_all_only(torch.Tensor, lambda values: bool(values.isfinite().all()), result):
                return result
        raise UserError(
            "The model returned infinite or NaN values, even in full precision. Its weights are "
            "probably corrupt, or come from a run that diverged."
        )

    def describe(self) -> str:
        count = len(self.indices)
        if is_discrete(self.accelerator):
            return f"{count} x {_get_device_properties(self.device).name}, {self.precision}"
        processes = f"{count} processes on " if count > 1 else ""
        return f"{processes}{count_usable_cores()} cores ({self.accelerator}), {self.precision}"

    def get_memory_bytes(self) -> int:
        """Return the bytes that one process may use on its device."""
        if is_discrete(self.accelerator):
            return _get_device_properties(self.device).total_memory
        return psutil.virtual_memory().total // len(self.indices)


def choose_hardware(
    accelerator: str = "auto", devices: Any = 1, precision: Any = "auto"
) -> Hardware:
    """Resolve `auto` in these three arguments of Lightning's Trainer."""
    accelerator, indices = choose_devices(accelerator, devices)
    precision = _PRECISION_ALIASES.get(str(precision), precision)
    require_choice("trainer.precision", precision, ("auto", "32-true", *_HALF_TYPES))
    if precision == "auto":
        precision = _choose_fastest_precision(accelerator, indices[0])
    if precision == "32-true" and accelerator == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # TF32 keeps 10 of fp32's 23 bits of mantissa.
    return Hardware(accelerator, indices, precision)


def choose_devices(accelerator: str, devices: Any) -> tuple[str, tuple[int, ...]]:
    """Return the accelerator and device indices without initializing CUDA, so forks stay safe."""
    require_choice("trainer.accelerator", accelerator, ("auto", "cpu", "gpu", "cuda", "mps"))
    gpu_counts = {} if accelerator == "cpu" else count_gpus()
    if accelerator in ("auto", "gpu"):
        fallback = "cpu" if accelerator == "auto" else "cuda"
        accelerator = next((name for name, count in gpu_counts.items() if count), fallback)
    available = gpu_counts.get(accelerator, 1)
    if not available:
        raise UserError("trainer.accelerator: torch finds no GPU on this machine. Use trainer=cpu.")
    if devices in ("auto", -1):
        devices = available
    indices = list(range(min(devices, 1025))) if type(devices) is int else devices
    is_list = isinstance(indices, list) and 0 < len(indices) <= 1024
    if not is_list or any(type(index) is not int or index < 0 for index in indices):
        raise UserError(f"trainer.devices={devices} must be a count, a list like [0,2], or auto.")
    if is_discrete(accelerator) and available == 1 < len(indices) and _is_multitask_slurm_step():
        return accelerator, (0,) * len(indices)  # --gpus-per-task=1 shows each task only its own
    if accelerator != "cpu" and max(indices) >= available:
        raise UserError(f"trainer.devices={devices}, but this machine has {available} GPU(s).")
    return accelerator, tuple(indices)


def count_gpus() -> dict[str, int]:
    """Return the number of visible GPUs for each accelerator."""
    return {"cuda": _count_cuda_devices(), "mps": int(torch.backends.mps.is_available())}


def _count_cuda_devices() -> int:
    """Count in a child: without NVML or on MIG, counting initializes CUDA and breaks forks."""
    if sys.platform != "linux" or not torch.backends.cuda.is_built() or torch.cuda.is_initialized():
        return torch.cuda.device_count()
    if child_pid := os.fork():
        return max(0, os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]))
    try:
        os._exit(torch.cuda.device_count())
    finally:
        os._exit(0)


def is_discrete(accelerator: str) -> bool:
    """Return whether `accelerator` has dedicated memory, unlike the CPU and MPS."""
    return accelerator not in ("cpu", "mps")


def _get_device_properties(device: torch.device) -> Any:
    return torch.get_device_module(device).get_device_properties(device)


def _choose_fastest_precision(accelerator: str, index: int) -> str:
    if is_discrete(accelerator):
        major = _get_device_properties(torch.device(accelerator, index)).major
        return "bf16-mixed" if major >= 8 else "16-mixed" if major == 7 else "32-true"
    # Native bf16 is faster than even fp32 Winograd convolutions. Emulated bf16 is far slower.
    has_bf16 = accelerator == "cpu" and has_cpu_instructions("avx512_bf16")
    return "bf16-mixed" if has_bf16 else "32-true"


def has_cpu_instructions(instructions: str) -> bool:
    """Return whether the CPU has an instruction set, named as in `torch.cpu.get_capabilities`."""
    return bool(torch.cpu.get_capabilities().get(instructions))


def get_memory_format() -> torch.memory_format:
    """Return channels-last, which is faster, except on a Mac that has a GPU.

    MPS has given wrong batch-norm gradients and aborted in max-pool with that layout (PyTorch
    issues 175189 and 175190), and models are converted before their device is known.
    """
    return torch.contiguous_format if torch.backends.mps.is_available() else torch.channels_last


def release_freed_memory() -> None:
    """Return glibc's retained free memory to the OS, for code that cannot reuse it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_cores_per_process() -> int:
    """Divide the node's cores between its ranks."""
    usable_cores = node_cores = count_usable_cores()
    if _is_multitask_slurm_step():  # srun may already have bound each task to its cores.
        node_cores = int(os.environ.get("SLURM_CPUS_ON_NODE", usable_cores))
    return max(1, min(usable_cores, node_cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def _is_multitask_slurm_step() -> bool:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
