"""Testing a localization model: on the whole image, or densely with greedy merging."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vgg_lab.checkpoints.exports import OnnxModel
from vgg_lab.data.transforms.resize import to_float_batch
from vgg_lab.evaluation.dense import compute_score_map
from vgg_lab.evaluation.predictor import BatchPrediction, Predictor
from vgg_lab.evaluation.protocols import average_log_posteriors, get_eval_transform
from vgg_lab.evaluation.result import rank_classes
from vgg_lab.models.localization import LocalizationModel, convert_to_corners
from vgg_lab.tasks.box_metrics import merge_greedily
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.hardware import Hardware


class LocalizationPredictor(Predictor):
    """Predicts a class and a box for each image. `Predictor` documents the arguments."""

    def __init__(
        self, models: Sequence[Any], hardware: Hardware, protocol: str, scales: Any
    ) -> None:
        if len(models) > 1:
            raise UserError("Localization models cannot be part of an ensemble.")
        if protocol != "center" and (protocol != "dense" or isinstance(models[0], OnnxModel)):
            raise UserError(
                f"protocol={protocol}: a localization model takes protocol=center (the whole "
                "image) or, from a checkpoint, dense."
            )
        if protocol == "center" and scales:
            raise UserError("For a localization model, scales= needs protocol=dense.")
        super().__init__(models, hardware, protocol, scales or models[0].preprocessing.short_side)
        # The sliding windows cover the whole image at its own aspect ratio.
        dense = replace(self.protocols[0], policy=replace(self.protocols[0].policy, mode="crop"))
        self.prepare = get_eval_transform(models[0]) if protocol == "center" else dense.prepare

    def _predict(self, prepared: Sequence[Any]) -> BatchPrediction:
        protocol, device = self.protocols[0], self.hardware.device
        if protocol.name == "center":
            logits, boxes = self.models[0](to_float_batch(torch.stack(list(prepared)).to(device)))
            return BatchPrediction(
                logits.float().log_softmax(1).to(device), boxes.float().to(device)
            )
        posteriors, merged = zip(*(self._predict_densely(views) for views in prepared), strict=True)
        return BatchPrediction(torch.stack(posteriors), torch.stack(merged))

    def _predict_densely(self, views: list[Tensor]) -> tuple[Tensor, Tensor]:
        model = self.models[0]
        assert isinstance(model, LocalizationModel)
        flips = (False, True) if self.protocols[0].flip else (False,)
        windows = [self._score_positions(model, view, flip) for view in views for flip in flips]
        logits = [model.decode(outputs)[0] for outputs, _, _ in windows]
        log_posterior = average_log_posteriors(
            torch.stack([part.mean(0).log_softmax(0) for part in logits])
        )
        label = rank_classes(log_posterior[None], 1, model.logit_offsets)[0, 0]
        boxes = []
        for outputs, origins, extent in windows:
            local = convert_to_corners(model.decode(outputs, label.expand(len(outputs)))[1]).clamp(
                0, 1
            )
            first, second = (origins + corner * extent for corner in local.split(2, dim=1))
            boxes.append(torch.cat([first.minimum(second), first.maximum(second)], dim=1))
        scores = torch.cat(logits).softmax(1)[:, label]
        with torch.autocast(scores.device.type, enabled=False):
            return log_posterior, merge_greedily(torch.cat(boxes).clamp(0, 1), scores)[0][0]

    def _score_positions(
        self, model: LocalizationModel, view: Tensor, flip: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs at each position, with each window's origin and extent in the image."""
        images = to_float_batch(view[None].to(self.hardware.device))
        outputs = compute_score_map(model, images.flip(3) if flip else images)[0].float()
        image_size = outputs.new_tensor([view.shape[1], view.shape[0]])
        rows, columns = (torch.arange(count, device=outputs.device) for count in outputs.shape[1:])
        origins = (
            torch.cartesian_prod(rows, columns).flip(1)
            * model.backbone_end.total_stride
            / image_size
        )
        is_sliding = model.architecture.pool == "flatten"
        extent = (
            outputs.new_tensor(model.preprocessing.shape[::-1]) / image_size
            if is_sliding
            else torch.ones_like(image_size)
        )
        if flip:
            origins[:, 0], extent[0] = 1 - origins[:, 0], -extent[0]
        return outputs.flatten(1).T, origins, extent
