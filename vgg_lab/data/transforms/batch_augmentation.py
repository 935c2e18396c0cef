"""Augmentation that is applied to a batch of crops, on its device."""

import numpy as np
import torch
from torch import Tensor

from vgg_lab.data.batch import Batch, copy_to_device
from vgg_lab.data.transforms import augmentation as columns
from vgg_lab.data.transforms.augmentation import Augmentation

# Principal components of ImageNet's RGB values, as published with fb.resnet.torch.
_EIGENVALUES = np.array([0.2175, 0.0188, 0.0045])
_EIGENVECTORS = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
)


def augment_batch(batch: Batch, augment: Augmentation, uniforms: np.ndarray) -> None:
    """Apply TrivialAugment, the colour shift, Cutout, and MixUp or CutMix, in place."""
    images = batch.images
    if augment.trivial:
        # This imports torchvision, which is slow.
        from vgg_lab.data.transforms.trivial_augment import apply_trivial_augment

        apply_trivial_augment(images, uniforms[:, columns.TRIVIAL])
    if augment.color:
        normal = torch.special.ndtri(torch.from_numpy(uniforms[:, columns.COLOR])).numpy()
        shift = (normal * augment.color * _EIGENVALUES) @ _EIGENVECTORS.T
        images += copy_to_device(shift.astype(np.float32), images.device)[:, :, None, None]
    if augment.cutout:
        sizes = np.full((len(uniforms), 2), augment.cutout)
        images.masked_fill_(_create_box_masks(images, uniforms[:, columns.CUTOUT], sizes), 0.5)
    if augment.has_mixing:
        _apply_mixup_or_cutmix(batch, augment, uniforms)


def _apply_mixup_or_cutmix(batch: Batch, augment: Augmentation, uniforms: np.ndarray) -> None:
    from scipy.special import betaincinv

    images, count = batch.images, len(uniforms)
    # Neighbours stay neighbours however an even batch is divided among devices.
    partner = copy_to_device(np.minimum(np.arange(count) ^ 1, count - 1), images.device)
    cutmix_probability = 0.5 if augment.mixup and augment.cutmix else float(bool(augment.cutmix))
    is_cutmix = uniforms[:, columns.MIX_MODE] < cutmix_probability
    alpha = np.where(is_cutmix, augment.cutmix, augment.mixup)
    fraction = betaincinv(alpha, alpha, uniforms[:, columns.MIX_FRACTION])
    sizes = np.where(is_cutmix, np.sqrt(fraction), 0)[:, None] * tuple(images.shape[2:])
    blend = copy_to_device(np.where(is_cutmix, 0, fraction).astype(np.float32), images.device)
    masks = _create_box_masks(images, uniforms[:, columns.MIX_CENTER], sizes)
    weight = masks + blend[:, None, None, None]
    images.lerp_(images[partner], weight)
    batch.partner_labels, batch.mix_lambda = batch.labels[partner], 1 - weight.mean((1, 2, 3))


def _create_box_masks(images: Tensor, centers: np.ndarray, sizes: np.ndarray) -> Tensor:
    """Return masks, (N, 1, H, W), of boxes with these `sizes`. `centers` are fractions."""
    shape = np.array(images.shape[2:])
    distance = np.abs(np.arange(shape.max()) + 0.5 - (centers * shape)[:, :, None])
    inside = copy_to_device(distance < sizes[:, :, None] / 2, images.device)
    return (inside[:, 0, : shape[0], None] & inside[:, 1, None, : shape[1]])[:, None]
