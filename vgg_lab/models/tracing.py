"""Learning the shape and cost of a user's module by running it once."""

import torch
from torch import Tensor, nn

from vgg_lab.utils.errors import UserError


@torch.no_grad()
def trace(key: str, module: nn.Module, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """Run a module on zeros, in eval mode. This also gives lazy modules their parameters.

    Args:
        key: The setting to name in an error.
        module: The module.
        shape: The shape of one input, without the batch.

    Returns:
        The shape of one output, and the multiply-adds that it takes.
    """
    from torch.utils.flop_counter import FlopCounterMode  # slow to import

    modes = {submodule: submodule.training for submodule in module.modules()}
    try:
        module.eval()(torch.zeros(2, *shape))
        with FlopCounterMode(display=False) as counter:
            output = module(torch.zeros(1, *shape))
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        shape_text = "x".join(map(str, shape))
        raise UserError(f"{key} fails on an input of {shape_text}: {error}") from None
    if not isinstance(output, Tensor):
        raise UserError(f"{key} must return one tensor, but returns a {type(output).__name__}.")
    for submodule, mode in modes.items():
        submodule.training = mode
    return tuple(output.shape[1:]), counter.get_total_flops() // 2
