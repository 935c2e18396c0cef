"""Users' code that a CUDA graph cannot replay, or can replay only after a new capture."""

import itertools
import random

import torch
from lightning import Callback
from torch import nn

import vgg_lab


class CountsCalls(nn.Module):
    """Its scale changes too slowly for a numerical check."""

    def __init__(self):
        super().__init__()
        self.call_count = 0

    def forward(self, feature_maps):
        self.call_count += self.training
        return feature_maps * (1 + 1e-5 * self.call_count)


class _ClassState:
    scales = itertools.cycle([1.0, 3.0])


class HidesState(nn.Module):
    """Its state is in an iterator, so only the comparison with an eager step detects it."""

    def forward(self, feature_maps):
        return feature_maps * (next(_ClassState.scales) if self.training else 1)


class SamplesOnHost(nn.Module):
    def forward(self, feature_maps):
        return feature_maps * 2 if self.training and random.random() < 1e-9 else feature_maps


class ReadsValue(nn.Module):
    def forward(self, feature_maps):
        return feature_maps / (1 + feature_maps.detach().abs().max().item())


class SynchronizesDevice(nn.Module):
    """Unlike `ReadsValue`, this reaches CUDA and invalidates the capture."""

    def forward(self, feature_maps):
        if feature_maps.is_cuda:
            torch.cuda.synchronize()
        return feature_maps


class RampsLoss(vgg_lab.Classifier):
    def losses(self, outputs, batch):
        logits, losses = super().losses(outputs, batch)
        return logits, losses * (2 if self.global_step > 5 else 1)


class IncreasesDropout(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == 4:
            module.net.layers["drop6"].p = 0.9


class HalvesGradients(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.net.layers["conv1_1"].weight.grad.mul_(0.5)


def format_block_overrides(name):
    return f"model.layers=[8,B,M,16] +model.blocks.B._target_={__name__}.{name}"


def format_callback_override(name):
    return f"+callbacks.{name}._target_={__name__}.{name}"


FALLBACK_CASES = {
    "CountsCalls": (format_block_overrides("CountsCalls"), "call_count changes at every step"),
    "HidesState": (format_block_overrides("HidesState"), "off an eager step in its"),
    "SamplesOnHost": (format_block_overrides("SamplesOnHost"), "draws random numbers on the host"),
    "ReadsValue": (format_block_overrides("ReadsValue"), "capturing the step failed"),
    "RampsLoss": (f"+module._target_={__name__}.RampsLoss", "uses trainer.global_step"),
}
REPLAY_CASES = {
    "multilabel": ("task=multilabel data.augment.cutmix=1", "replays the training step"),
    "regression": ("task=regression data.image_size=[8,12]", "replays the training step"),
    "recapture": (format_callback_override("IncreasesDropout"), "replays the training step"),
    "gradient_hook": (format_callback_override("HalvesGradients"), "HalvesGradients implements"),
    "accumulation": ("trainer.accumulate_grad_batches=2", "gradients are accumulated"),
    "other_optimizer": ("optimizer=sgd optimizer._target_=torch.optim.RMSprop", "not a fused"),
    "options": (
        "optimizer=adamw ema=0.9 trainer.gradient_clip_val=0.1 trunk_lr_scale=0.5 "
        "data.augment.mixup=1 balance_classes=true trainer.precision=bf16-mixed",
        "replays the training step",
    ),
}
