"""Style transfer (Gatys, Ecker and Bethge, 2016), from coarse to fine."""

import functools
import math
from collections.abc import Sequence

from PIL import Image
from torch import Tensor

from vgg_lab.applications.lbfgs import run_lbfgs
from vgg_lab.applications.perceptual_loss import LossFeatures, PerceptualLoss
from vgg_lab.applications.pyramid import add_upsampled_residual, resize_to_batch
from vgg_lab.data.transforms.resize import to_image
from vgg_lab.models.vgg import VGG
from vgg_lab.runs.progress import Progress
from vgg_lab.utils.hardware import Hardware

MIN_SIZE = 128


def build_style_loss(
    model: VGG, content_layer: str | None = None, style_layers: Sequence[str] | None = None
) -> PerceptualLoss:
    """Build the loss. The defaults are relu4_2 or its equivalent, and each stage's first ReLU."""
    names = [layer.name for layer in model.get_activation_layers()]
    content = content_layer or ("relu4_2" if "relu4_2" in names else names[len(names) * 2 // 3])
    style = style_layers or [name for name in names if name.endswith("_1")]
    return PerceptualLoss(content, style, model)


def prepare_target(
    loss: PerceptualLoss, content: Tensor, style: Image.Image, strength: float
) -> LossFeatures:
    """Return the target, and reweight `loss` so that each style term starts at `strength`.

    Gram matrices differ by orders of magnitude between layers and styles, which rules out fixed
    weights. `style` is resized to the area of `content`, to keep the relative size of its strokes.
    """
    scale = math.sqrt(content[0, 0].numel() / (style.width * style.height))
    content_target = loss.target(content)
    style_grams = loss.target(resize_to_batch(style, scale * max(style.size), content.device)).style
    for name, feature_maps in content_target.content.items():
        loss.content[name] = 1 / max(float(feature_maps.square().mean()), 1e-12)
    for name, gram in style_grams.items():
        error = (content_target.style[name] - gram).square().mean() + 1e-3 * gram.square().mean()
        loss.style[name] = strength / max(float(error), 1e-20)
    return LossFeatures(content_target.content, style_grams)


def transfer_style(
    loss: PerceptualLoss,
    content: Image.Image,
    style: Image.Image,
    size: int,
    steps: int,
    strength: float,
    hardware: Hardware,
) -> tuple[Image.Image, float]:
    """Return the stylized image and its loss, after `steps` steps at each pyramid level."""
    halvings = range(max(int(math.log2(size / MIN_SIZE)), 0), -1, -1)
    levels = [resize_to_batch(content, size / 2**n, hardware.device) for n in halvings]
    result = coarse = levels[0]
    with Progress("Stylizing", sum(steps * 4**n for n in halvings), "units") as progress:
        for index, level in enumerate(levels):
            start, coarse = add_upsampled_residual(result, coarse, level), level
            target = prepare_target(loss, level, style, strength)
            iterates = run_lbfgs(functools.partial(loss, target=target), start, hardware)
            for _ in range(steps):
                result, value = next(iterates)
                progress.advance(4**index, f"loss {value:.4g}")  # Cost is proportional to area.
    return to_image(result[0]), value


def transfer_colors(image: Image.Image, content: Image.Image) -> Image.Image:
    """Combine the luminance of `image` with the chrominance of `content`."""
    _, *chroma = content.resize(image.size, Image.Resampling.LANCZOS).convert("YCbCr").split()
    return Image.merge("YCbCr", [image.convert("L"), *chroma]).convert("RGB")
