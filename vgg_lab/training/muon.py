"""Muon (Jordan et al., 2024) for convolution weights and AdamW for the rest, as one optimizer."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
import torch.distributed
from torch import Tensor

from vgg_lab.training.learning_rate import AUTO_LR, compute_scaled_lrs, override_lrs


class Muon(torch.optim.AdamW):
    """Moves each convolution's filters by an orthogonalised step, and keeps their norm constant.

    Every group's `lr` is the base learning rate, and `lr_ratio` is the factor for its `kind`, so
    one value serves models with and without batch norm. A step clears the convolutions' gradients.

    Args:
        params: The groups that `build_parameter_groups` returns.
        lr: The size of a step relative to the filters, where batch norm follows them. With
            "auto" it is 0.1, and `Classifier` lowers it in runs of more than 1,000 steps.
        momentum: Nesterov momentum for the filters.
        plain_ratio: The fraction of `lr` for filters that no batch norm follows.
        norm_ratio: The fraction for the scales and biases of normalisation layers.
        head_ratio: The fraction for a fully connected layer, times its number of inputs.
        weight_decay: AdamW's weight decay. It does not act on the filters.
        fused: Whether AdamW uses its fused kernel.
    """

    dtype = torch.float32  # of the orthogonalisation; `Classifier` sets bf16 under bf16-mixed
    rank, world_size = 0, 1

    def __init__(
        self,
        params: Iterable[dict[str, Any]],
        lr: float | Literal["auto"] = "auto",
        momentum: float = 0.6,
        plain_ratio: float = 0.15,
        norm_ratio: float = 0.15,
        head_ratio: float = 4.0,
        weight_decay: float = 0.0,
        fused: bool | None = None,
    ) -> None:
        ratios = {
            "normalized_filters": 1.0,
            "filters": plain_ratio,
            "norms": norm_ratio,
            "biases": 0.01,
        }
        groups = []
        for group in params:
            if group["kind"] == "matrices":  # Adam moves a unit's input in step with its fan-in
                for matrix in group["params"]:
                    ratio = head_ratio / max(matrix.shape[1], 64)
                    groups.append({**group, "params": [matrix], "lr_ratio": ratio})
            else:
                groups.append({**group, "lr_ratio": ratios[group["kind"]]})
        self.has_auto_lr, base_lr = lr == "auto", AUTO_LR if lr == "auto" else lr
        super().__init__(groups, base_lr, betas=(0.9, 0.99), weight_decay=weight_decay, fused=fused)
        self.momentum = momentum

    def partition_across_ranks(self, rank: int, world_size: int) -> None:
        """Under DDP, whose ranks have equal gradients, let each orthogonalise some of them."""
        self.rank, self.world_size = rank, world_size

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with override_lrs(self, compute_scaled_lrs(self, "lr_ratio")):
            lrs = {
                weight: group["lr"]
                for group in self.param_groups
                if group["kind"].endswith("filters")
                for weight in group["params"]
                if weight.grad is not None
            }
            if lrs:
                self._step_convolutions(lrs)
            super().step()
        return loss

    def _step_convolutions(self, lrs: dict[Tensor, Any]) -> None:
        """All layers go through each operation together, because a GPU would wait for the host."""
        by_size = sorted(lrs, key=lambda weight: (-weight.numel(), weight.shape))
        partitions = [by_size[rank :: self.world_size] for rank in range(self.world_size)]
        weights = list(itertools.chain(*partitions))
        states = [self.state[weight] or self._initialize_state(weight) for weight in weights]
        gradients: list[Any] = [weight.grad for weight in weights]
        velocities = [state["velocity"] for state in states]
        torch._foreach_mul_(velocities, self.momentum)
        torch._foreach_add_(velocities, gradients)
        torch._foreach_add_(gradients, velocities, alpha=self.momentum)
        torch._foreach_div_(gradients, _compute_norms(gradients, [1e-12] * len(weights)))

        directions = self._compute_directions(partitions)
        floors = [state.get("norm_floor", 1e-12) for state in states]
        norms = _compute_norms(weights, floors)
        torch._foreach_mul_(directions, norms)
        torch._foreach_mul_(
            directions, [lrs[weight] / _compute_orthogonal_norm(weight) for weight in weights]
        )
        torch._foreach_sub_(weights, directions)
        torch._foreach_div_(norms, _compute_norms(weights, floors))
        torch._foreach_mul_(weights, norms)
        for weight in weights:
            weight.grad = None  # so that AdamW passes over it

    def _initialize_state(self, weight: Tensor) -> dict[str, Any]:
        state = self.state[weight]  # AdamW expects a step count in every state that it loads
        state.update(step=torch.zeros(()), velocity=torch.zeros_like(weight))
        if not weight.any():  # at constant norm it would stay zero, so let it grow to torch's own
            state["norm_floor"] = (len(weight) / 3) ** 0.5
        return state

    def _compute_directions(self, partitions: list[list[Tensor]]) -> list[Tensor]:
        """Orthogonalise this rank's gradients, and fetch the other ranks' in one collective."""
        sizes = [[weight.numel() for weight in partition] for partition in partitions]
        local_weights, reference = partitions[self.rank], partitions[0][0]
        buffers = [reference.new_empty(max(map(sum, sizes)), dtype=self.dtype) for _ in partitions]
        if local_weights:
            # With the channels last, as they are in memory, this flattens without a copy.
            rows = [weight.grad.permute(0, 2, 3, 1).flatten() for weight in local_weights]  # type: ignore[union-attr]
            gradients, start = torch.cat(rows).to(self.dtype), 0
            for shape, group in itertools.groupby(weight.shape for weight in local_weights):
                batch = len(list(group)), shape[0], -1
                span = slice(start, start := start + batch[0] * shape.numel())
                orthogonalize(gradients[span].view(batch), buffers[self.rank][span].view(batch))
        if self.world_size > 1:
            torch.distributed.all_gather(buffers, buffers[self.rank])
        return [
            flat.view(len(weight), *weight.shape[2:], -1).permute(0, 3, 1, 2)
            for partition, size, buffer in zip(partitions, sizes, buffers, strict=True)
            for weight, flat in zip(
                partition, buffer[: sum(size)].to(reference.dtype).split(size), strict=True
            )
        ]


def _compute_norms(tensors: list[Tensor], floors: list[float]) -> list[Tensor]:
    norms = list(torch._foreach_norm(tensors))
    torch._foreach_clamp_min_(norms, floors)
    return norms


def _compute_orthogonal_norm(weight: Tensor) -> float:
    """The norm of an orthogonal step. Depthwise filters have only as many directions as taps."""
    outputs, inputs, height, width = weight.shape
    return (min(outputs, height * width) if inputs == 1 else outputs) ** 0.5


def orthogonalize(matrices: Tensor, out: Tensor | None = None) -> Tensor:
    """Push the singular values of a batch of matrices of norm 1 towards 1.

    The three Newton-Schulz steps run on the small Gram matrices, so each large matrix is
    multiplied only twice.
    """
    a, b, c = 3.4445, -4.7750, 2.0315
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    gram = torch.bmm(wide, wide.mT)
    for step in range(3):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # the step is a * I + factor
        if step < 2:
            half = torch.baddbmm(gram, factor, gram, beta=a)
            gram = torch.baddbmm(half, half, factor, beta=a)
        if step == 0:
            total = factor
            total.diagonal(dim1=1, dim2=2).add_(a)
        else:
            total = torch.baddbmm(total, factor, total, beta=a)
    return torch.bmm(matrices, total.mT, out=out) if is_tall else torch.bmm(total, wide, out=out)
