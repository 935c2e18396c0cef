"""Activation and gradient statistics, and the messages of failed runs."""

import math
from dataclasses import dataclass

import torch

from vgg_lab.data.batch import Batch
from vgg_lab.models.base import ImageModel
from vgg_lab.models.vgg import VGG
from vgg_lab.training.classifier import Classifier


@dataclass
class ActivationStatistics:
    """Per-layer statistics of a few images."""

    dead_fractions: dict[
        str, float
    ]  # for each activation, the fraction of units that are zero for all images
    spread: dict[str, float]  # how much each layer's output differs from image to image

    @property
    def output_spread(self) -> float:
        return list(self.spread.values())[-1]


@torch.no_grad()
def measure_activations(model: ImageModel, batch: Batch) -> ActivationStatistics:
    """Run part of a batch in eval mode, which leaves statistics and random numbers alone."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    values = batch.images[: min(32, max(8, len(batch.images) // 4))]
    dead, spread = {}, {}
    if isinstance(model, VGG):
        values = values if batch.after else model.normalize(values)
        skip_inputs = {batch.after: values}
        for name in model.get_layer_names(batch.after):
            values = model.run_layer(name, values, skip_inputs)
            if model.plan[name].kind == "activation":
                dead[name] = (values.amax([0, *range(2, values.ndim)]) <= 0).float().mean()
                spread[name] = (values[1:] - values[:1]).abs().mean()
    else:
        values = model(values)
        values = values if model.output_scale is None else values / model.output_scale
    spread["the last layer"] = (values[1:] - values[:1]).abs().mean()
    for module, mode in modes:
        module.training = mode
    return ActivationStatistics(_to_floats(dead), _to_floats(spread))


def read_gradient_norms(module: Classifier) -> dict[str, float]:
    """Return the norm of the gradient of each layer's weight, by the layer's name."""
    return _to_floats(
        {_get_layer_name(key): norm for key, norm in module.get_gradient_norms().items()}
    )


def _to_floats(values: dict[str, torch.Tensor]) -> dict[str, float]:
    """Fetch all values at once, so that the host waits for the GPU only once."""
    numbers = torch.stack([value.float() for value in values.values()]).tolist() if values else []
    return dict(zip(values, numbers, strict=True))


def _get_layer_name(key: str) -> str:
    """Return the layer that a key of a model's state dict belongs to."""
    return key.partition(".")[2].rpartition(".")[0]


def describe_divergence(module: Classifier, symptom: str) -> str:
    """Return the message for a run whose numbers are no longer finite."""
    tensors = module.net.state_dict().items()
    nonfinite_layer = next(
        (_get_layer_name(key) for key, tensor in tensors if not tensor.isfinite().all()), None
    )
    location = (
        f" The first layer with such weights is {nonfinite_layer}." if nonfinite_layer else ""
    )
    return (
        f"Training diverged by step {module.global_step}: {symptom}. Guessing would give a loss of "
        f"{module.task.get_chance_loss():.4f}.{location}\n"
        f"Try a lower optimizer.lr (it is {module.trainer.optimizers[0].defaults['lr']:g}), "
        "a longer scheduler.warmup, or trainer.gradient_clip_val=1. "
        "Only finite weights were ever saved."
    )


def describe_stall(
    module: Classifier, statistics: ActivationStatistics, gradients: dict[str, float], steps: int
) -> str:
    """Return the message for a run that has been at chance for `steps`."""
    lines = [
        f"The model is not learning: it has been at chance for {steps} steps.",
        f"  The loss is {module.latest_metrics.get('train/loss', math.nan):.4f}; "
        f"guessing gives {module.task.get_chance_loss():.4f}.",
    ]
    if statistics.dead_fractions and max(statistics.dead_fractions.values()) >= 0.5:
        worst = max(statistics.dead_fractions, key=statistics.dead_fractions.__getitem__)
        lines.append(f"  {statistics.dead_fractions[worst]:.0%} of the units of {worst} are dead.")
    if constant_layer := next(
        (name for name, spread in statistics.spread.items() if spread < 1e-3), None
    ):
        lines.append(f"  From {constant_layer} on, different images give the same output.")
    if gradients:
        weakest = min(reversed(gradients), key=gradients.__getitem__)
        lines.append(f"  The weakest gradient is at {weakest}, with norm {gradients[weakest]:.1e}.")
    lines.append(
        "Try a lower optimizer.lr, model.init=identity, model.batch_norm=true or optimizer=muon, "
        "and check the labels. To continue regardless, set health.patience=null."
    )
    return "\n".join(lines)
