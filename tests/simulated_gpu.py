"""A simulated GPU, so that a machine without a GPU can run the GPU-only code paths.

Tensors on the device `sim` hold real values and are computed on the CPU. As on CUDA, mixing them
with CPU tensors raises an error. `COUNTS` counts operations and host synchronizations ("waits").
`install` is irreversible, so call it in a separate process.
"""

import collections
import contextlib
import functools
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torchvision
from lightning import Callback
from torch.utils import backend_registration
from torch.utils._mode_utils import no_dispatch

DEVICE_TYPE, aten = "sim", torch.ops.aten
COUNTS = collections.Counter()
_COPIES = {aten.copy_, aten._to_copy}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# These synchronize, because the host needs their result or its shape.
_SYNCHRONIZING = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select}
_SYNCHRONIZING |= {aten.bincount, aten._unique2, aten.unique_dim}
_faulty_operation = None  # the name of the kernel whose output is perturbed
_libraries = []  # Kernels are unregistered when their library is garbage-collected.


def map_leaves(function, value):
    """Apply `function` to each leaf of an operation's arguments, faster than `tree_map`."""
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([map_leaves(function, item) for item in value])
    return function(value)


def list_leaves(value):
    map_leaves((leaves := []).append, value)
    return leaves


def _detach(value):
    return value.detach() if isinstance(value, torch.Tensor) else value


class DeviceTensor(torch.Tensor):
    """Reports the device `sim`, and stores its values in the CPU tensor `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        layout = host.shape, host.stride(), host.storage_offset()
        # A view of a weight is not an inference tensor.
        with torch.inference_mode(host.is_inference()):
            tensor = cls._make_wrapper_subclass(
                cls, *layout, dtype=host.dtype, device=f"{DEVICE_TYPE}:0"
            )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, *args, **kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def __repr__(self):
        return f"{DEVICE_TYPE}:{self.host}"

    def __format__(self, specification):
        return format(self.cpu(), specification)

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)

    def record_stream(self, stream):
        pass

    def tolist(self):
        return self.cpu().tolist()


def _is_on_device(value):
    return isinstance(value, DeviceTensor)


def _to_host(value):
    if isinstance(value, torch.device) and value.type == DEVICE_TYPE:
        return torch.device("cpu")
    return value.host if _is_on_device(value) else value


def _dispatch(operation, /, *args, **kwargs):
    packet, wait_count = operation.overloadpacket, COUNTS["waits"]
    tensors = [leaf for leaf in list_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    host_tensors = [tensor for tensor in tensors if not _is_on_device(tensor)]
    if packet in _COPIES:
        target = args[0].device if packet is aten.copy_ else kwargs.get("device") or args[0].device
        non_blocking = kwargs.get("non_blocking") or args[2:] == (True,)
        COUNTS["waits"] += target.type != DEVICE_TYPE or (bool(host_tensors) and not non_blocking)
    else:
        target = kwargs.get("device") or torch.device(DEVICE_TYPE)
        COUNTS["waits"] += packet in _SYNCHRONIZING
        if packet in _INDEXING and _is_on_device(args[0]):  # whose indices may be on the CPU
            indices = [index for index in args[1] if index is not None]
            COUNTS["waits"] += any(not _is_on_device(i) or i.dtype == torch.bool for i in indices)
            host_tensors = [value for value in args[2:3] if not _is_on_device(value)]
        writes_to_host = (
            operation._schema.is_mutable and host_tensors and host_tensors[0] is tensors[0]
        )
        if writes_to_host or any(tensor.ndim for tensor in host_tensors):
            raise RuntimeError(f"{operation}: expected all tensors to be on the same device")
    COUNTS["operations"] += not operation.is_view
    if SimulatedGraph.capturing and COUNTS["waits"] > wait_count:
        raise RuntimeError("called a synchronizing CUDA operation")
    execute = SimulatedGraph.capturing.record if SimulatedGraph.capturing else _call_kernel
    result = execute(operation, *map_leaves(_to_host, (args, kwargs)))
    if target.type != DEVICE_TYPE:
        return result
    mutated_tensors = {
        id(_to_host(tensor)): tensor for tensor in tensors if operation._schema.is_mutable
    }

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in mutated_tensors:
            return DeviceTensor(value)
        tensor = mutated_tensors[id(value)]
        if (tensor.shape, tensor.stride()) != (value.shape, value.stride()):  # as after squeeze_
            with no_dispatch(), torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Meta):
                tensor.as_strided_(value.shape, value.stride(), value.storage_offset())
        return tensor

    return map_leaves(to_device, result)


def _call_kernel(operation, args, kwargs):
    result = operation(*args, **kwargs)
    is_faulty = operation.overloadpacket.__name__ == _faulty_operation
    return result * 1.1 if is_faulty else result


class SimulatedGraph:
    """A CUDA graph's semantics.

    A replay repeats the recorded operations on the same memory, with every Python number frozen
    and no Python code run. A capture leaves existing tensors and the random generator unchanged.
    """

    capturing = None

    def capture_begin(self, pool, capture_error_mode):
        self.calls, self.original_values, SimulatedGraph.capturing = [], [], self

    def record(self, operation, args, kwargs):
        # A view has its own shape, which later in-place operations on the tensor do not change.
        inputs = map_leaves(_detach, (args, kwargs))
        if operation._schema.is_mutable or "batch_norm" in operation.__name__:
            tensors = [leaf for leaf in list_leaves(inputs) if isinstance(leaf, torch.Tensor)]
            self.original_values += [(t, t.clone()) for t in tensors if 0 not in t.stride()]
        random_state = torch.get_rng_state()
        result = _call_kernel(operation, args, kwargs)
        torch.set_rng_state(random_state)
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            outputs = list_leaves(map_leaves(_detach, result))
            self.calls.append((operation, *inputs, outputs))
        return result

    def capture_end(self):
        SimulatedGraph.capturing = None
        while self.original_values:
            tensor, value = self.original_values.pop()
            tensor.data.copy_(value)

    @torch.no_grad()
    def replay(self):
        COUNTS["operations"] += 1
        COUNTS["replays"] += 1
        for operation, args, kwargs, outputs in self.calls:
            results = list_leaves(_call_kernel(operation, args, kwargs))
            for output, result in zip(outputs, results, strict=True):
                if torch.is_tensor(output) and output.data_ptr() != result.data_ptr():
                    output.data.copy_(result)


class _DeviceModule(backend_registration._DummyBackendModule):
    """The device module of `sim`, equivalent to `torch.cuda`."""

    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))
    manual_seed = set_device = synchronize = staticmethod(lambda *arguments: None)
    CUDAGraph, stream = SimulatedGraph, contextlib.nullcontext
    Stream = current_stream = staticmethod(lambda device=None: mock.Mock())
    graph_pool_handle = get_sync_debug_mode = set_sync_debug_mode = empty_cache = synchronize
    reset_peak_memory_stats = synchronize
    memory_reserved = max_memory_allocated = staticmethod(lambda device: 2**20)
    mem_get_info = staticmethod(
        lambda device: (int(os.environ.get("SIMULATED_GPU_FREE", 2**34)), 2**34)
    )
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])

    def get_device_properties(self, device):
        # Compute capability 7, as on a T4, supports fp16 but not bf16.
        major = int(os.environ.get("SIMULATED_GPU_GENERATION", 8))
        return SimpleNamespace(name="simulated GPU", major=major, total_memory=2**34)


def _register_kernels():
    kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([kernels, fallbacks])
    ranges = aten.arange.default, aten.arange.start, aten.arange.start_step
    for factory in (aten.empty.memory_format, aten.empty_strided.default, *ranges):
        kernels.impl(factory, functools.partial(_dispatch, factory), "PrivateUse1")

    def copy_from(source, target, non_blocking=False):
        return _dispatch(aten.copy_.default, target, source, non_blocking)

    def run_with_autocast(operation, dtype, /, *args, **kwargs):
        dtype = dtype or torch.get_autocast_dtype(DEVICE_TYPE)
        args = [a.to(dtype) if _is_on_device(a) and a.is_floating_point() else a for a in args]
        with torch.autocast(DEVICE_TYPE, enabled=False):
            return operation(*args, **kwargs)

    kernels.impl("_copy_from", copy_from, "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    low_precision_ops = dict.fromkeys([aten.conv2d, aten.linear, aten.matmul, aten.bmm])
    fp32_ops = dict.fromkeys([aten.cross_entropy_loss, aten.mse_loss, aten.rsqrt], torch.float32)
    for packet, dtype in (low_precision_ops | fp32_ops).items():
        cast = functools.partial(run_with_autocast, packet.default, dtype)
        kernels.impl(packet.default, cast, "AutocastPrivateUse1")


def _register_with_lightning():
    from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
    from lightning.pytorch.plugins import MixedPrecision
    from lightning.pytorch.strategies import SingleDeviceStrategy
    from lightning.pytorch.trainer.connectors import accelerator_connector as connector

    device = torch.device(DEVICE_TYPE, 0)

    class Accelerator(CPUAccelerator.__base__):
        setup_device = teardown = staticmethod(lambda *arguments: None)
        parse_devices = staticmethod(lambda devices: devices)
        get_parallel_devices = staticmethod(lambda devices: [device])
        auto_device_count = is_available = staticmethod(lambda: 1)
        name = staticmethod(lambda: DEVICE_TYPE)

    # Lightning treats an unknown accelerator as the CPU (strategy) or as CUDA (precision).
    choose_strategy = connector._AcceleratorConnector._choose_strategy
    connector._AcceleratorConnector._choose_strategy = lambda self: (
        SingleDeviceStrategy(device)
        if self._accelerator_flag == DEVICE_TYPE
        else choose_strategy(self)
    )
    connector.MixedPrecision = lambda precision, device_type: MixedPrecision(
        precision,
        device_type.replace("cuda", DEVICE_TYPE),
        torch.amp.GradScaler(DEVICE_TYPE) if precision == "16-mixed" else None,
    )
    torch.cuda.Stream, torch.cuda.stream = object, contextlib.nullcontext  # used by DDPStrategy
    AcceleratorRegistry.register(DEVICE_TYPE, Accelerator)


class CountOneStep(Callback):
    """Writes the `COUNTS` of the sixth step, from its batch start to the next, to counts.json."""

    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_step == 5:
            COUNTS.clear()
        if trainer.global_step == 6:
            Path("counts.json").write_text(json.dumps(COUNTS))


def _apply_by_swapping(module, apply, *arguments, **options):
    """Move parameters by swapping, which keeps their identity although their class changes."""
    with mock.patch.object(torch.__future__, "_swap_module_params_on_conversion", True):
        return apply(module, *arguments, **options)


def _decode_jpegs(files, mode, device):
    """Decode with libjpeg. A marker in a file's JPEG comment simulates an nvJPEG failure."""
    if any(b"unsupported by nvJPEG" in file.numpy().tobytes() for file in files):
        raise RuntimeError("nvjpegDecode failed")
    COUNTS["decoded"] += len(files)
    return [torchvision.io.decode_image(file, mode).to(device) for file in files]


def install():
    """Register `sim` as this process's only GPU, which `trainer.accelerator=auto` selects."""
    from vgg_lab.utils import hardware

    global _faulty_operation
    _faulty_operation = os.environ.get("SIMULATED_GPU_FAULT")
    backend_registration._setup_privateuseone_for_python_backend(DEVICE_TYPE, _DeviceModule())
    _register_kernels()
    _register_with_lightning()
    torch.nn.Module._apply = functools.partialmethod(_apply_by_swapping, torch.nn.Module._apply)
    sys.modules["torch.optim.optimizer"]._foreach_supported_types.append(DeviceTensor)
    torch.utils._foreach_utils._foreach_supported_types.append(DeviceTensor)
    torchvision.io.decode_jpeg = _decode_jpegs
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch.distributed.Backend.backend_capability["gloo"].append(DEVICE_TYPE)
    hardware.count_gpus = lambda: {DEVICE_TYPE: 1, "cuda": 0}
