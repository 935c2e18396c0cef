"""SLURM, CUDA without NVML, macOS and Windows, simulated with mocks."""

import functools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import vgg_lab
from tests.support import TINY, build_small_model, run_failing_command
from vgg_lab.data.workers import WorkerPool
from vgg_lab.launch import processes, sweep
from vgg_lab.launch.slots import Slot
from vgg_lab.runs import signals
from vgg_lab.utils import hardware
from vgg_lab.utils.errors import Interrupted, UserError


@pytest.fixture(autouse=True)
def restore_environment():
    with mock.patch.dict(os.environ):
        yield


def enter_srun_task(tasks_per_node, task_count, **extra_variables):
    """Adopt the variables of task 5 of `srun -n TASK_COUNT`, without --ntasks-per-node."""
    variables = {
        "NTASKS": task_count,
        "STEP_NUM_TASKS": task_count,
        "STEP_TASKS_PER_NODE": tasks_per_node,
    }
    variables |= {
        "PROCID": 5,
        "LOCALID": 1,
        "NODEID": 1,
        "STEP_NODELIST": "gpu[07-08]",
    } | extra_variables
    os.environ.update({f"SLURM_{key}": str(value) for key, value in variables.items()})
    processes.export_slurm_ranks()


def test_srun_tasks_become_ranks_with_separate_cores_and_gpus(monkeypatch):
    enter_srun_task("4(x2)", 8, CPUS_ON_NODE=32)
    keys = "MASTER_ADDR WORLD_SIZE LOCAL_WORLD_SIZE RANK LOCAL_RANK GROUP_RANK".split()
    assert [os.environ[key] for key in keys] == ["gpu07", "8", "4", "5", "1", "1"]
    for visible_count in (8, 32):  # with and without CPU binding by srun
        monkeypatch.setattr(
            hardware, "count_usable_cores", lambda visible_count=visible_count: visible_count
        )
        assert hardware.count_cores_per_process() == 8
    for visible_count, index in ((4, 1), (1, 0)):  # --gpus-per-node=4, or --gpus-per-task=1
        monkeypatch.setattr(
            hardware, "count_gpus", lambda visible_count=visible_count: {"cuda": visible_count}
        )
        selected = hardware.choose_hardware("auto", 4, "32")
        assert selected.device == torch.device("cuda", index) and len(selected.devices) == 4


def test_uneven_task_distribution_is_rejected():
    with pytest.raises(UserError, match="ntasks-per-node"):
        enter_srun_task("4,3", 7)


def test_nonzero_ranks_wait_during_a_requeue(monkeypatch):
    events = []
    monkeypatch.setattr(time, "sleep", lambda seconds: events.append(seconds))
    monkeypatch.setattr(
        sweep, "_skip_resume_or_run", mock.Mock(side_effect=Interrupted(signal.SIGUSR2))
    )
    job = mock.MagicMock(config=SimpleNamespace(), command="train")
    hydra = SimpleNamespace(sweeper={}, launcher={}, sweep=SimpleNamespace(dir="."))
    # On every rank but the first, submitit's handler just returns.
    with signals.use_stop_handler(lambda *_: events.append("requeue")), pytest.raises(Interrupted):
        sweep.run_in_sweep(job, hydra)
    assert events == ["requeue", 300]


@pytest.mark.parametrize(
    ("accelerator", "has_nccl", "backend"),
    [("cuda", True, "nccl"), ("cuda", False, "gloo"), ("cpu", True, "gloo")],
)
def test_process_group_backend_matches_the_device(accelerator, has_nccl, backend, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(torch.distributed, "init_process_group", init_process_group := mock.Mock())
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock())
    hardware.Hardware(accelerator, (0, 1), "32-true").init_process_group()
    init_process_group.assert_called_once_with(backend)


def test_counting_gpus_does_not_initialize_cuda(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", device_count := mock.Mock(return_value=2))
    monkeypatch.setattr(os, "sched_setaffinity", mock.Mock())
    os.environ["CUDA_VISIBLE_DEVICES"] = "MIG-a,MIG-b"
    assert hardware.choose_devices("auto", "auto") == ("cuda", (0, 1))
    Slot(1, 2).bind_resources(1)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "MIG-b" and not device_count.called


@pytest.mark.parametrize("pool", ["flatten", "avg", "max"])
def test_norm_and_pool_inputs_are_not_channels_last_on_macos(pool, monkeypatch):
    contiguity_flags = []

    class RecordMemoryFormats(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if "batch_norm" in str(operation) or "max_pool" in str(operation):
                tensors = [tensor for tensor in args if getattr(tensor, "ndim", 0) == 4]
                # The gradient of a mean is an expanded tensor, which has neither layout.
                contiguity_flags.extend(
                    tensor.is_contiguous() or 0 in tensor.stride() for tensor in tensors
                )
            return operation(*args, **kwargs or {})

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    model = build_small_model(classes=10, size=8, batch_norm=True, pool=pool)
    module, loss = vgg_lab.Classifier(model), vgg_lab.PerceptualLoss("pool1", "pool2", model)
    data = vgg_lab.ImageDataModule("digits", image_size=8)
    for images in (data.sample(4).images, data.sample(4, epoch=0).images):
        with RecordMemoryFormats():
            module(images).sum().backward()
            loss(images.requires_grad_(), images.flip(0)).backward()
    assert len(contiguity_flags) > 20 and all(contiguity_flags)


def send_ctrl_c(error):
    """Send SIGINT to this rank's parent, as a console does, then save and raise `error`."""
    signals.install_stop_handler(signals.DeferredStopHandler(saves_checkpoint=True))
    signal.signal(signal.SIGTERM, lambda *_: os._exit(1))  # as on Windows
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(0.3)
    Path("saved").touch()
    raise error


@pytest.mark.parametrize("error", [Interrupted(signal.SIGINT), UserError("The disk is full.")])
def test_on_windows_ctrl_c_lets_ranks_save_and_ends_the_sweep(error, monkeypatch):
    monkeypatch.setattr(signals, "sys", mock.Mock(wraps=sys, platform="win32"))
    with pytest.raises(Interrupted):
        processes.run_ranks(functools.partial(send_ctrl_c, error), 1)
    assert Path("saved").exists()


def test_fp32_on_cuda_disables_tf32(monkeypatch):
    monkeypatch.setattr(hardware, "count_gpus", lambda: {"cuda": 1})
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    hardware.choose_hardware(precision="bf16-mixed")
    assert torch.backends.cudnn.allow_tf32
    hardware.choose_hardware(precision="32-true")
    assert not torch.backends.cudnn.allow_tf32


def test_fp16_training_on_the_cpu_is_rejected():
    assert "only on GPUs" in run_failing_command("train", *TINY, "trainer.precision=16-mixed")


@pytest.mark.parametrize("package", ["vgg_lab", "benchmarks"])
def test_importing_the_package_disables_onnxruntime_telemetry(package):
    del os.environ["ORT_DISABLE_TELEMETRY"]
    code = f"import os, {package}; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1\n"


@pytest.mark.skipif(sys.platform != "linux", reason="forkserver is the default only on Linux")
def test_loader_workers_are_direct_children_of_the_training_process():
    class ParentReader:  # Only a forked worker can use a local class.
        def __getitem__(self, request):
            return os.getppid()

    assert [pid for _, pid in WorkerPool(ParentReader(), [0, 1], 2)] == [os.getpid()] * 2
