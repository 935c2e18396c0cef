"""DeepDream (Mordvintsev, Olah and Tyka, 2015) and activation maximization."""

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from vgg_lab.applications.lbfgs import compute_value_and_grad
from vgg_lab.applications.pyramid import add_upsampled_residual, resize_to_batch
from vgg_lab.backends.cpu.winograd import optimize_convolutions
from vgg_lab.data.transforms.resize import to_image
from vgg_lab.models.vgg import VGG
from vgg_lab.runs.progress import Progress
from vgg_lab.utils.errors import UserError, require_number
from vgg_lab.utils.hardware import Hardware

OCTAVE_SCALE = 1.5
STEP_SIZE = 0.015


class DeepDream:
    """Gradient ascent on a layer's squared activations, or on the sum of one channel."""

    def __init__(
        self, model: VGG, layer: str | None, channel: int | None, hardware: Hardware, seed: int = 0
    ) -> None:
        activations = model.get_activation_layers()
        self.layer = model.get_layer(layer) if layer else activations[len(activations) * 3 // 4]
        if channel is not None:
            require_number("filter", channel, 0, self.layer.channels - 1, integer=True)
            if self.layer.kind == "activation":  # An inactive ReLU has zero gradient.
                self.layer = model.plan[model.get_layer_names(stop=self.layer.name)[-2]]
        self.model = model.truncate_after([self.layer.name]).eval().requires_grad_(False)
        optimize_convolutions(self.model.to(hardware.device))
        self.channel, self.hardware = channel, hardware
        self.generator = torch.Generator().manual_seed(seed)

    def generate_noise(self, size: int) -> Image.Image:
        return to_image(0.5 + 0.03 * torch.randn(3, size, size, generator=self.generator))

    def optimize_image(
        self, image: Image.Image, size: int, steps: int, octaves: int
    ) -> Image.Image:
        device, min_size = self.hardware.device, max(self.layer.total_stride, 4)
        levels = [
            resize_to_batch(image, size / OCTAVE_SCALE**n, device) for n in reversed(range(octaves))
        ]
        levels = [level for level in levels if min(level.shape[2:]) >= min_size]
        if not levels:
            raise UserError(f"size={size} makes the image too small for layer={self.layer.name}.")
        result = coarse = levels[0]
        with Progress("Dreaming", steps * len(levels), "steps") as progress:
            for level in levels:
                result, coarse = add_upsampled_residual(result, coarse, level), level
                for _ in range(steps):
                    result = self._ascend_step(result)
                    progress.advance(1)
        return to_image(result[0])

    def _ascend_step(self, image: Tensor) -> Tensor:
        # Random jitter prevents grid artifacts from pooling.
        shift = torch.randint(-16, 17, (2,), generator=self.generator).tolist()

        def compute_objective(image: Tensor) -> Tensor:
            outputs = self.model.run(image.roll(shift, (2, 3))).float()
            return (outputs.square() if self.channel is None else outputs[:, self.channel]).sum()

        _, gradient = self.hardware.run_with_fp32_fallback(
            compute_value_and_grad, compute_objective, image
        )
        gradient = gaussian_blur(gradient, [5, 5], [0.9, 0.9])
        return (image.detach() + STEP_SIZE * gradient / (gradient.std() + 1e-20)).clamp(0, 1)
