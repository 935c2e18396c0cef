"""Check that the devices match the CPU, and print what a bug report needs."""

import copy
import functools
import logging
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import torch
from lightning import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from PIL import Image
from torch import Tensor, nn

from vgg_lab.backends.cuda_graph import supports_graphs
from vgg_lab.data.batch import Batch, BatchIndices
from vgg_lab.data.datamodule import ImageDataModule
from vgg_lab.data.images import FileImages
from vgg_lab.data.loader import Loader
from vgg_lab.data.split import Split
from vgg_lab.data.transforms.augmentation import Augmentation
from vgg_lab.data.transforms.crops import CropReader
from vgg_lab.data.workers import choose_worker_count
from vgg_lab.launch import console
from vgg_lab.models.factory import build_model
from vgg_lab.runs.provenance import get_environment
from vgg_lab.training.classifier import Classifier
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.hardware import Hardware, choose_hardware, is_discrete

log = logging.getLogger(__name__)

# Together these models have every layer type. The values are width multipliers.
MODELS = {"simple_cnn": 0.5, "vgg11_lrn": 0.125, "vgg11_bn": 0.125, "fast": 0.25, "speedrun": 0.25}
CPU = Hardware("cpu", (0,), "32-true")
STEPS = 12


def run() -> bool:
    """Print the report, and return whether every check passed."""
    console.log_to_console()
    console.suppress_library_warnings()
    logging.getLogger("vgg_lab.training").setLevel(logging.WARNING)
    info, all_devices = get_environment(), choose_hardware(devices="auto")
    log.info("%s", ", ".join(f"{name} {version}" for name, version in info["versions"].items()))
    log.info("%s, %s (%s)", info["platform"], info["cpu"], torch.backends.cpu.get_cpu_capability())
    log.info("CUDA %s, cuDNN %s", torch.version.cuda, torch.backends.cudnn.version())
    log.info("Loader: %s", _benchmark_loader(all_devices.device))
    data, all_passed = ImageDataModule("digits", image_size=32, batch_size=32), True
    batch = data.sample(64)
    train_on_cpu = functools.cache(lambda name: _train_model(name, CPU, data)[0])
    for index in all_devices.indices:
        hardware = choose_hardware(devices=[index])
        gigabytes = hardware.get_memory_bytes() / 1e9
        log.info("\n%s: %s, %.0f GB", hardware.device, hardware.describe(), gigabytes)
        for name in MODELS:
            try:
                trained, graph_status = _train_model(name, hardware, data)
                passed, details = _compare_models(train_on_cpu(name), trained, hardware, batch)
                details += graph_status
            except UserError as error:
                passed, details = False, str(error)
            except Exception:  # The remaining checks are still informative.
                passed, details = False, traceback.format_exc()
            log.info("%-6s %-10s %s", "ok" if passed else "FAILED", name, details)
            all_passed &= passed
    log.info("\n%s", "All checks passed." if all_passed else "Please report this whole output.")
    return all_passed


def _train_model(name: str, hardware: Hardware, data: ImageDataModule) -> tuple[nn.Module, str]:
    """Return the model, and a status suffix if it was trained with CUDA graphs."""
    uses_graphs = supports_graphs(hardware.device) and hardware.precision != "16-mixed"
    torch.manual_seed(0)
    model = build_model(name, 10, 32, width=MODELS[name], dropout=0.0)
    Trainer(
        accelerator=hardware.accelerator,
        devices=list(hardware.indices) if is_discrete(hardware.accelerator) else 1,
        precision=hardware.precision,  # type: ignore[arg-type]
        plugins=[LightningEnvironment()],  # disables cluster detection
        max_steps=STEPS,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Classifier(model, cuda_graphs=uses_graphs), datamodule=data)
    return model, "; CUDA graph agrees" * uses_graphs


def _compare_models(
    reference: nn.Module, trained: nn.Module, hardware: Hardware, batch: Batch
) -> tuple[bool, str]:
    """Compare with the CPU. Training amplifies rounding, so gradients use identical weights."""
    expected_loss, expected = _compute_gradient(reference, CPU, batch)
    loss = _compute_gradient(trained, CPU, batch)[0]
    passed = loss < (expected_loss + np.log(10)) / 2  # at least half of the CPU's progress
    details = f"loss after {STEPS} steps {loss:.2f} (CPU {expected_loss:.2f}); gradient off by"
    for precision, tolerance in ({hardware.precision: 0.3} | {"32-true": 0.02}).items():
        variant = choose_hardware(devices=list(hardware.indices), precision=precision)
        gradient = _compute_gradient(reference, variant, batch)[1]
        error = float((gradient - expected).norm() / expected.norm())
        passed &= error < tolerance
        details += f" {error:.2%} in {precision},"
    return bool(passed), details.rstrip(",")


def _compute_gradient(model: nn.Module, hardware: Hardware, batch: Batch) -> tuple[float, Tensor]:
    model = copy.deepcopy(model).to(hardware.device).train()
    images, labels = (values.to(hardware.device) for values in batch)
    with hardware.autocast():
        loss = nn.functional.cross_entropy(model(images).float(), labels, reduction="sum")
    gradients = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
    return loss.item() / len(labels), torch.cat([part.flatten().cpu() for part in gradients])


def _benchmark_loader(device: torch.device) -> str:
    """Time the loader on a generated JPEG that has the size of a typical ImageNet file."""
    workers = choose_worker_count(10**6, device)
    requests = [BatchIndices(np.zeros(16, np.int64), epoch) for epoch in range(16 * workers)]
    with tempfile.TemporaryDirectory() as directory:
        noise = np.random.default_rng(0).integers(256, size=(120, 160, 3), dtype=np.uint8)
        Image.fromarray(noise).resize((500, 375)).save(Path(directory, "a.jpg"), quality=92)
        images = FileImages(Path(directory), np.array([b"a.jpg"]))
        split = Split(images, np.zeros(1, np.int64), ["a"])
        crops = CropReader(split, 224, 256, Augmentation(scale=[256, 512], flip=True), seed=0)
        loader = Loader(crops, requests, device, workers)
        for _ in range(2):  # the first pass starts the workers
            start_time = time.perf_counter()
            count = sum(len(batch.labels) for batch in loader)
    throughput = count / (time.perf_counter() - start_time)
    return f"{throughput:,.0f} crops a second with {workers} workers"
