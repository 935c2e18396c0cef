"""A perceptual loss that applies the model's own input normalization."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from vgg_lab.backends.cpu.winograd import is_eager, optimize_convolutions
from vgg_lab.checkpoints.loading import load_model
from vgg_lab.models.vgg import VGG, require_vgg
from vgg_lab.utils.errors import UserError, require_choice

LayerWeights = Mapping[str, float] | Sequence[str] | str


@dataclass
class LossFeatures:
    """A batch's feature maps (`content`) and Gram matrices (`style`), by layer name."""

    content: dict[str, Tensor]
    style: dict[str, Tensor]


class PerceptualLoss(nn.Module):
    """The mean distance between two images' features (content) and Gram matrices (style).

    Its inputs are images and a target, both NCHW, grayscale or RGB. The target gets no gradient.

    Args:
        content: The layers whose features are compared: names, or names with weights.
        style: The layers whose Gram matrices are compared, in the same form.
        weights: A model, or any `weights` argument of `load_model`.
        input_range: The values of black and of white in the images.
        distance: `l2` for the mean squared difference, or `l1` for the mean absolute one.
    """

    def __init__(
        self,
        content: LayerWeights = "relu3_3",
        style: LayerWeights = (),
        weights: VGG | str | Path = "vgg16",
        input_range: tuple[float, float] = (0.0, 1.0),
        distance: str = "l2",
    ) -> None:
        super().__init__()
        require_choice("distance", distance, ("l1", "l2"))
        if not input_range[0] < input_range[1]:
            raise UserError(f"input_range={input_range} must be (black, white), black < white.")
        self.content, self.style = _parse_layer_weights(content), _parse_layer_weights(style)
        self.input_range = input_range
        self.distance = functional.mse_loss if distance == "l2" else functional.l1_loss
        model = weights if isinstance(weights, nn.Module) else load_model(weights)
        layers = [*self.content, *self.style]
        backbone = require_vgg(model, "The perceptual loss").truncate_after(layers)
        optimize_convolutions(backbone.float().eval().requires_grad_(False))
        # The tuple prevents registration, so a parent cannot save, train, cast or reinitialize it.
        self._backbone = (backbone,)

    def forward(self, images: Tensor, target: Tensor | LossFeatures) -> Tensor:
        if isinstance(target, Tensor):
            target = self.target(target)
        # An untrained generator's output can have any range, so only targets are checked.
        actual = self._encode(images, self.content, self.style, check=False)
        with torch.autocast(images.device.type, enabled=False):
            terms = self._compare(actual.content, target.content, self.content)
            terms += self._compare(actual.style, target.style, self.style)
            return torch.stack(terms).sum()

    @torch.no_grad()
    def target(self, content: Tensor, style: Tensor | None = None) -> LossFeatures:
        """Precompute a target for `forward`. `style` defaults to the `content` image."""
        content = content.detach()  # Forward-mode derivatives pass through `no_grad`.
        if style is None:
            return self._encode(content, self.content, self.style)
        features = self._encode(content, self.content, ()).content
        return LossFeatures(features, self._encode(style.detach(), (), self.style).style)

    def _compare(
        self, actual: dict[str, Tensor], expected: dict[str, Tensor], weights: dict[str, float]
    ) -> list[Tensor]:
        terms = []
        for name, weight in weights.items():
            values, target = actual[name], expected[name].to(actual[name].device)
            if values.shape[1:] != target.shape[1:] or len(target) not in (1, len(values)):
                raise UserError(
                    f"{name} has shape {tuple(values.shape)}, but {tuple(target.shape)} for the "
                    "target. Use the same image size, and one target in total or one per image."
                )
            terms.append(weight * self.distance(values, target.expand_as(values)))
        return terms

    def _encode(
        self, images: Tensor, content: Collection[str], style: Collection[str], check: bool = True
    ) -> LossFeatures:
        if images.ndim != 4 or images.shape[1] not in (1, 3):
            raise UserError(f"images must have shape (N, 1 or 3, H, W), not {tuple(images.shape)}.")
        black, white = self.input_range
        if not images.is_floating_point() and white <= 1:
            raise UserError("images are integers. Divide by 255, or set input_range=(0, 255).")
        (backbone,) = self._backbone
        if backbone.normalize.mean.device != images.device:
            with torch.inference_mode(False):  # Inference tensors would break later training.
                backbone.to(images.device)
        images = (images.float() - black) / (white - black)
        min_size = max(layer.total_stride for layer in backbone.plan.values())
        if min(images.shape[2:]) < min_size:  # Pooling would produce an empty feature map.
            images = functional.interpolate(images, [max(n, min_size) for n in images.shape[2:]])
        features = backbone.taps(images, [*content, *style], check=check)
        features = {name: values.float() for name, values in features.items()}
        with torch.autocast(images.device.type, enabled=False):
            grams = {name: compute_gram_matrix(features[name]) for name in style}
        return LossFeatures({name: features[name] for name in content}, grams)


def compute_gram_matrix(features: Tensor) -> Tensor:
    """Return the channels' inner products over positions, divided by C * H * W."""
    count = features[0].numel()
    if is_eager(features) and not features.is_contiguous():  # gives channels-last gradients
        return _GramMatrix.apply(features.permute(0, 2, 3, 1).flatten(1, 2)) / count
    rows = features.flatten(1).unflatten(1, (features.shape[1], -1))  # gives contiguous gradients
    return rows @ rows.mT / count


class _GramMatrix(torch.autograd.Function):
    """The product is symmetric, so its gradient takes one multiplication, not autograd's two."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return rows.mT @ rows

    @staticmethod
    def backward(ctx, gradient: Tensor) -> Tensor:  # type: ignore[no-untyped-def, override]
        return ctx.saved_tensors[0] @ (gradient + gradient.mT)


def _parse_layer_weights(layers: LayerWeights) -> dict[str, float]:
    if isinstance(layers, Mapping):
        return dict(layers)
    return dict.fromkeys([layers] if isinstance(layers, str) else layers, 1.0)
