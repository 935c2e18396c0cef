"""Minimizing a loss over an image's pixels, with L-BFGS."""

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from vgg_lab.utils.hardware import Hardware

# The mean change of a pixel in the first step. L-BFGS estimates the curvature from that step, so
# rounding errors would dominate a smaller one.
INITIAL_STEP_SIZE = 0.003
MAX_STALLED_STEPS = 4

LossFn = Callable[[Tensor], Tensor]


def run_lbfgs(loss_fn: LossFn, start: Tensor, hardware: Hardware) -> Iterator[tuple[Tensor, float]]:
    """Yield the best image so far and its loss, after each evaluation of `loss_fn`.

    Without a line search, L-BFGS can diverge. It then restarts from the best image.
    """
    best_image, best_loss, step_size = start.clamp(0, 1), math.inf, INITIAL_STEP_SIZE
    while True:
        stalled_steps, initial_loss = 0, best_loss
        for image, value in _iterate_steps(loss_fn, best_image, step_size, hardware):
            stalled_steps += 1
            if value < best_loss:
                best_image, best_loss, stalled_steps = image, value, 0
            yield best_image, best_loss
            if stalled_steps > MAX_STALLED_STEPS:
                break
        if best_loss == initial_loss:
            step_size /= 2


def _iterate_steps(
    loss_fn: LossFn, start: Tensor, step_size: float, hardware: Hardware
) -> Iterator[tuple[Tensor, float]]:
    """Optimize a residual at five resolutions, because low frequencies converge slowly at one."""
    residuals = [
        start.new_zeros(1, 3, *(-(-size // 2**level) for size in start.shape[2:])).requires_grad_()
        for level in reversed(range(5))
    ]
    optimizer = torch.optim.LBFGS(
        residuals, max_iter=1, history_size=30, tolerance_grad=0, tolerance_change=0
    )
    while True:
        residual = functools.reduce(_merge_levels, residuals)
        # torch's first step has an L1 norm of 1 over all pixels.
        image = (start + step_size * start.numel() * residual).nan_to_num().clamp(0, 1)
        value, gradient = hardware.run_with_fp32_fallback(compute_value_and_grad, loss_fn, image)
        yield image.detach(), value.item()
        optimizer.zero_grad()
        image.backward(gradient)
        optimizer.step(value.detach)


def compute_value_and_grad(loss_fn: LossFn, image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scalar `loss_fn(image)` and its gradient with respect to `image`."""
    image, device_type = image.detach().requires_grad_(), image.device.type
    value, scale = loss_fn(image), 1.0
    is_autocast = torch.is_autocast_enabled(device_type)
    if is_autocast and torch.get_autocast_dtype(device_type) == torch.float16:
        # Loss scaling keeps the pixel gradients within the range of fp16.
        scale = image.numel() / max(abs(value.item()), 1e-20)
    with torch.autocast(device_type, enabled=False):
        return value.detach(), torch.autograd.grad(value * scale, image)[0] / scale


def _merge_levels(coarse: Tensor, fine: Tensor) -> Tensor:
    return fine + 0.6 * functional.interpolate(coarse, fine.shape[2:], mode="bilinear")
