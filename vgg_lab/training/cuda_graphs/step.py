"""The training step as a function of static tensors, in the two forms that can be captured."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor, nn

from vgg_lab.data.batch import Batch


@dataclass
class StepOutputs:
    """The results of one step.

    Args:
        loss: The detached loss.
        gradients: Each used parameter's gradient, if the step did not apply them.
        gradient_norms: Their norms by name, if it did.
    """

    loss: Tensor
    gradients: dict[nn.Parameter, Tensor] = field(default_factory=dict)
    gradient_norms: dict[str, Tensor] = field(default_factory=dict)

    def attach_gradients(self) -> Tensor:
        """Return the loss as a tensor whose backward pass yields `gradients`.

        DDP, accumulation, hooks and the optimizer then work as after an eager forward pass.
        """
        if not self.gradients:
            return self.loss
        return _PrecomputedGradients.apply(self.loss, [*self.gradients.values()], *self.gradients)


def compute_norms(model: nn.Module) -> dict[str, Tensor]:
    """Return the gradient norm of each convolution weight and matrix, by parameter name."""
    gradients = {
        name: parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.ndim > 1 and parameter.grad is not None
    }
    norms = torch._foreach_norm([*gradients.values()]) if gradients else []
    return dict(zip(gradients, norms, strict=True))


def run_update(module: Any, trainer: Trainer, batch: Batch) -> StepOutputs:
    """Run the forward and backward passes, the clipping and the optimizer."""
    optimizer = trainer.optimizers[0]
    optimizer.zero_grad()
    try:
        with trainer.precision_plugin.forward_context():
            loss = module.compute_loss(batch)
        loss.backward()
        norms = compute_norms(module.net)
        module.clip_and_step(trainer, optimizer)
    finally:
        optimizer.zero_grad()
    return StepOutputs(loss.detach(), gradient_norms=norms)


def run_passes(module: Any, trainer: Trainer, batch: Batch) -> StepOutputs:
    """Run the forward and backward passes, and return the gradients without accumulating them."""
    caller = _Caller(module, module.compute_loss)
    parameters = {name: each for name, each in caller.named_parameters() if each.requires_grad}
    # The aliases keep DDP's and users' hooks on the parameters out of the graph.
    aliases = {name: nn.Parameter(parameter.detach()) for name, parameter in parameters.items()}
    with trainer.precision_plugin.forward_context():
        loss = torch.func.functional_call(caller, aliases, (batch,))
    gradients = torch.autograd.grad(loss, [*aliases.values()], allow_unused=True)
    pairs = zip(parameters.values(), gradients, strict=True)
    return StepOutputs(loss.detach(), {key: value for key, value in pairs if value is not None})


class _Caller(nn.Module):
    """Lets `functional_call` call a method of `module` other than `forward`."""

    def __init__(self, module: nn.Module, method: Callable[[Batch], Tensor]) -> None:
        super().__init__()
        self.module, self.forward = module, method


class _PrecomputedGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        # The products are new tensors, so the next replay does not overwrite `parameter.grad`.
        return None, None, *torch._foreach_mul(ctx.gradients, scale)
