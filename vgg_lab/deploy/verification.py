"""Comparing an exported model with the original."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vgg_lab.data.transforms.resize import to_float_batch
from vgg_lab.models.base import ImageModel
from vgg_lab.runs.progress import Progress
from vgg_lab.tasks.registry import get_task

Model = Callable[[Tensor], Any]


@torch.no_grad()
def compare_models(original: ImageModel, exported: Model, pixels: Tensor) -> dict[str, float]:
    """Measure agreement and throughput on the uint8 `pixels`, in batches of 1, 3 and then 8."""
    batches = [pixels[:1], pixels[1:4], *pixels[4:].split(8)]
    batches = [to_float_batch(batch).contiguous() for batch in batches if len(batch)]
    task = get_task(original)
    agreement_count, max_difference, max_output, seconds = 0.0, torch.zeros(()), 0.0, [0.0, 0.0]
    models: list[Model] = [original, exported]
    for model in models:
        model(batches[0])  # warm-up
    with Progress("Comparing", len(pixels)) as progress:
        for images in batches:
            outputs = []
            for index, model in enumerate(models):
                start_time = time.perf_counter()
                result = model(images)
                seconds[index] += time.perf_counter() - start_time
                outputs.append(result if isinstance(result, tuple) else (result,))
            agreement_count += float(task.measure_agreement(outputs[0][0], outputs[1][0]).sum())
            expected, actual = (torch.cat(parts, dim=1) for parts in outputs)
            max_difference = max_difference.maximum((expected - actual).abs().max())  # keeps NaN
            max_output = max(max_output, float(expected.abs().max()))
            progress.advance(len(images))
    return {
        "count": len(pixels),
        "agreement": agreement_count / len(pixels),
        "max_difference": float(max_difference),
        "max_output": max_output,
        "torch_images_per_second": len(pixels) / seconds[0],
        "images_per_second": len(pixels) / seconds[1],
    }
