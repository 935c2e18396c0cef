"""Fitting a temperature and logit offsets to validation logits."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

LOG_TEMPERATURE_BOUNDS = (-4, 4)
OFFSET_RESIDUAL_STD = 0.5


def fit_temperature_and_offsets(
    logits: Tensor, labels: Tensor, log_priors: Tensor
) -> tuple[float, Tensor]:
    """Fit `logits / temperature + offsets` to the labels (Alexandari et al., 2020).

    Class weights remove `log_priors` from the logits, but only in part once a model overfits.
    So the offsets are a fitted multiple of `log_priors`, plus a residual for each class.
    Gaussian priors keep the multiple near 1 and the residuals near 0 when images are few.
    """
    from scipy.optimize import minimize

    logits, log_priors = logits.double(), log_priors.double()

    def compute_offsets(parameters: Tensor) -> Tensor:
        return (1 + parameters[1]) * log_priors + OFFSET_RESIDUAL_STD * parameters[2:]

    @torch.enable_grad()
    def compute_loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = torch.tensor(values, requires_grad=True)
        loss = functional.cross_entropy(
            logits / parameters[0].exp() + compute_offsets(parameters),
            labels,
            reduction="sum",
            label_smoothing=2 / (len(labels) + 2),
        )
        loss = loss + parameters[1:].square().sum() / 2
        return loss.item(), torch.autograd.grad(loss, parameters)[0].numpy()

    bounds = [LOG_TEMPERATURE_BOUNDS] + [(None, None)] * (1 + len(log_priors))
    solution = minimize(compute_loss_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds).x
    return round(math.exp(solution[0]), 4), compute_offsets(torch.from_numpy(solution)).float()


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the divisor of the logits that makes the labels most likely (Guo et al., 2017).

    As in Platt's scaling, the labels are smoothed by one image's worth. Otherwise a model that gets
    a few images all right would claim certainty.
    """
    smoothing = 2 / (len(labels) + 2)

    def compute_loss(temperature: float) -> Tensor:
        scaled = logits.double() / temperature
        return functional.cross_entropy(scaled, labels, label_smoothing=smoothing)

    return 1.0 if logits.shape[1] == 1 else minimize_temperature(compute_loss)


def minimize_temperature(compute_loss: Callable[[float], Tensor]) -> float:
    """Return the temperature with the lowest loss."""
    from scipy.optimize import minimize_scalar

    solution = minimize_scalar(
        lambda exponent: float(compute_loss(math.exp(exponent))),
        bounds=LOG_TEMPERATURE_BOUNDS,
        method="bounded",
    )
    return round(math.exp(solution.x), 4)
