"""Grad-CAM (Selvaraju et al., 2017), and a layer's feature maps with its receptive field."""

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image
from torch import Tensor

from vgg_lab.evaluation.dense import compute_feature_maps
from vgg_lab.models.spec import Layer
from vgg_lab.models.vgg import VGG
from vgg_lab.utils.errors import UserError
from vgg_lab.visualization.canvas import RED
from vgg_lab.visualization.image_grid import draw_box, draw_image_grid, resize_to_fit

FIGURE_SIZE = 512
MAX_CHANNELS = 15


def compute_grad_cam(model: VGG, image: Tensor, label: int) -> Tensor:
    """Return the heatmap of class `label` for a batch of one image, with values in [0, 1]."""
    layers = model.get_activation_layers()
    if not layers:
        raise UserError("Grad-CAM needs a model with at least one convolution.")
    end = model.backbone_end
    if end.skip:  # Exclude the layers that the skip connection to the head bypasses.
        layers = [x for x in (*layers, end) if model.find_cache_layer(x.name) == x.name]
    # Use the deepest layer with enough resolution to localize the class.
    layer = next((layer for layer in reversed(layers) if min(layer.spatial_size) >= 4), layers[0])
    with torch.no_grad():
        feature_maps = compute_feature_maps(model, image, layer.name)
    with torch.enable_grad():
        logits = model.run_head(model.run(feature_maps.requires_grad_(), layer.name, end.name))
        (gradient,) = torch.autograd.grad(logits[0, label], feature_maps)
    heatmap = (gradient.float().mean((2, 3), keepdim=True) * feature_maps.detach()).sum(1)[0].relu()
    return heatmap / heatmap.max().clamp(min=1e-20)


def draw_heatmap(image: Image.Image, heatmap: Tensor) -> Image.Image:
    image = resize_to_fit(image, FIGURE_SIZE)
    upsampled = Image.fromarray(heatmap.cpu().numpy()).resize(image.size, Image.Resampling.BICUBIC)
    return Image.blend(image, _apply_colormap(np.asarray(upsampled), "turbo"), 0.45)


def draw_feature_maps(
    feature_maps: Tensor, size: torch.Size, image: Image.Image, layer: Layer
) -> Image.Image:
    """Draw the receptive field of the largest activation, then the most active channels.

    `feature_maps` is the output of `layer` for `image` at the input `size` (height, width).
    """
    feature_maps = feature_maps.float().cpu()
    channels = feature_maps.amax((1, 2)).argsort(descending=True)[:MAX_CHANNELS].tolist()
    row, column = divmod(int(feature_maps[channels[0]].argmax()), feature_maps.shape[2])
    start = np.array([column, row]) * layer.total_stride + layer.field_start
    corners = np.concatenate([start, start + layer.receptive_field]) / ((size[1], size[0]) * 2)
    image = resize_to_fit(image, FIGURE_SIZE)
    draw_box(image, corners.clip(0, 1).tolist(), RED)
    tiles = [image]
    captions = [[f"{layer.name} sees {layer.receptive_field} of {min(size)} pixels"]]
    for channel in channels:
        low, high = feature_maps[channel].aminmax()
        scaled = (feature_maps[channel] - low) / (high - low).clamp(min=1e-20)
        tile = _apply_colormap(scaled.numpy(), "magma")
        tiles.append(tile.resize(image.size, Image.Resampling.NEAREST))
        captions.append([f"channel {channel}, peak {high:.3g}"])
    return draw_image_grid(tiles, captions, columns=4, cell=256)


def _apply_colormap(values: np.ndarray, colormap: str) -> Image.Image:
    return Image.fromarray(colormaps[colormap](values.clip(0, 1), bytes=True)).convert("RGB")
