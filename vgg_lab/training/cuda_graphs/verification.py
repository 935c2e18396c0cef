"""Comparing a graph's replay with an eager step from the same state."""

import math
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from vgg_lab.training.cuda_graphs.step import StepOutputs

# Some of cuDNN's backward kernels add in another order at each call.
LOSS_TOLERANCE, UPDATE_TOLERANCE = 1e-3, 2e-2


@torch.no_grad()
def compare_with_eager_step(
    replay: Callable[[], StepOutputs],
    run_eagerly: Callable[[], StepOutputs],
    state: Mapping[str, list[Tensor]],
    device: torch.device,
) -> tuple[StepOutputs, str | None]:
    """Take one step both ways, and keep only the effects of the eager one.

    Args:
        replay: Replays the step's graph.
        run_eagerly: Runs the same step without the graph.
        state: The tensors that a step updates, by kind.
        device: The device whose random numbers the step draws.

    Returns:
        The eager step's outputs, and a description of the first mismatch, if there is one.
    """
    # One copy of the state first holds its old values, and then the replay's.
    copies = {kind: [tensor.clone() for tensor in tensors] for kind, tensors in state.items()}
    with torch.random.fork_rng([device], device_type=device.type):
        outputs = replay()
    replayed = {kind: list(map(Tensor.clone, each)) for kind, each in _group(outputs).items()}
    scales = {kind: _compute_norm(tensors, device) for kind, tensors in replayed.items()}
    for kind, tensors in state.items():
        scales[kind] = _compute_norm(map(_subtract, tensors, copies[kind]), device)
        for tensor, copy in zip(tensors, copies[kind], strict=True):
            _swap_values(tensor, copy)
    with torch.enable_grad():
        outputs = run_eagerly()
    replayed |= copies
    for kind, expected in {**_group(outputs), **state}.items():
        if [each.shape for each in replayed[kind]] != [each.shape for each in expected]:
            return outputs, "a replay uses other parameters than an eager step"
        error = _compute_norm(map(_subtract, replayed[kind], expected), device)
        tolerance = LOSS_TOLERANCE if kind == "loss" else UPDATE_TOLERANCE
        has_diverged = not math.isfinite(_compute_norm(expected, device))  # for HealthCheck
        if not (error <= tolerance * scales[kind] < math.inf or has_diverged):
            relative_error = error / max(scales[kind], 1e-30)
            return outputs, f"a replay is {relative_error:.1%} off an eager step in its {kind}"
    return outputs, None


def _group(outputs: StepOutputs) -> dict[str, list[Tensor]]:
    return {"loss": [outputs.loss], "gradients": [*outputs.gradients.values()]}


def _compute_norm(tensors: Iterable[Tensor], device: torch.device) -> float:
    """Return the norm of all values together. Only one tensor is needed at a time."""
    norms = [torch.zeros((), device=device), *(tensor.float().norm() for tensor in tensors)]
    return torch.stack(norms).norm().item()


def _swap_values(first: Tensor, second: Tensor) -> None:
    values = first.clone()
    first.copy_(second)
    second.copy_(values)


def _subtract(first: Tensor, second: Tensor) -> Tensor:
    return first.float() - second.float()  # A buffer may be boolean.
