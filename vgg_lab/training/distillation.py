"""Learning from a teacher's probabilities (Hinton, Vinyals and Dean, 2015)."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor

from vgg_lab.data.datamodule import ImageDataModule
from vgg_lab.data.transforms.resize import ResizePolicy, resize_batch
from vgg_lab.models.base import ImageModel
from vgg_lab.models.folding import optimize_for_inference
from vgg_lab.runs.progress import Progress
from vgg_lab.tasks.base import Task
from vgg_lab.tasks.registry import get_task
from vgg_lab.utils.errors import UserError, format_names
from vgg_lab.utils.sizes import (
    count_pixels,
)


class Distillation:
    """The distillation loss and its teachers.

    It is not a module, so the teacher is never trained, put in training mode or saved.

    Args:
        teachers: Models from `load_model`. The probabilities of several are averaged. Each gets
            the student's crop, resized to its own size, and its classes are matched by name.
        weight: The teacher's fraction of the loss. The labels get the rest.
        temperature: Both models' logits are divided by this.
        cache: Whether the teacher scores each training image once, as it would in testing, instead
            of each crop in each epoch. That saves most of the time when the teacher is large.
    """

    def __init__(
        self,
        teachers: Sequence[Any],
        weight: float = 0.5,
        temperature: float = 4.0,
        cache: bool = False,
    ) -> None:
        self.task = get_task(*teachers)
        if self.task.name == "localization":
            raise UserError("teacher: a localization model cannot be a teacher. Name a classifier.")
        self.teachers = [
            optimize_for_inference(model) if isinstance(model, ImageModel) else model
            for model in teachers
        ]
        self.weight, self.temperature, self.cache = weight, temperature, cache
        self._cached_targets: Tensor | None = None
        self._class_indices: list[Tensor] = []

    def set_student_task(self, task: Task) -> None:
        """Compare outputs as the student's task does, whose kind the teachers must share."""
        if task.name != self.task.name:
            raise UserError(f"The teacher has task={self.task.name}, but the student {task.name}.")
        self.task = task

    def prepare(self, class_names: Sequence[str], device: torch.device) -> None:
        """Move the teachers to the student's device, and find its classes among theirs."""
        self._class_indices = []
        for model in self.teachers:
            if unknown := [name for name in class_names if name not in model.class_names]:
                raise UserError(
                    f"The teacher does not know the classes {format_names(unknown)}. "
                    f"Its classes are: {format_names(model.class_names)}."
                )
            columns = [model.class_names.index(name) for name in class_names]
            self._class_indices.append(torch.tensor(columns).to(device))
            if isinstance(model, ImageModel):
                model.to(device)

    @torch.no_grad()
    def store(self, data: ImageDataModule, trainer: Trainer) -> None:
        """Score all training images. The ranks share the work."""
        count, device = len(data.get_split("train")), trainer.strategy.root_device
        self.prepare(data.class_names, device)
        groups: dict[ResizePolicy, list[int]] = {}  # Teachers with one policy share a pass.
        for index, model in enumerate(self.teachers):
            policy = ResizePolicy.from_preprocessing(model.preprocessing)
            groups.setdefault(policy, []).append(index)
        cached = torch.zeros(len(groups), count, data.num_classes, device=device)
        with Progress("Teacher", count * len(groups), enabled=trainer.is_global_zero) as progress:
            for targets, indices in zip(cached, groups.values(), strict=True):
                inputs = [self.teachers[index].preprocessing for index in indices]
                largest = max(inputs, key=lambda preprocessing: count_pixels(preprocessing.size))
                for batch in data.copy_with_preprocessing(largest).build_sequential_loader("train"):
                    if batch.loss_weight:
                        with trainer.precision_plugin.forward_context():
                            scores = self._compute_targets(batch.images, indices)
                        targets[batch.indices] = scores
                    progress.advance(len(batch.images) * trainer.world_size)
        cached = trainer.strategy.reduce(cached, reduce_op="sum")
        rows = [row for row, indices in enumerate(groups.values()) for _ in indices]  # by teacher
        self._cached_targets = (
            self.task.averaging.average(cached[rows], 0) if len(groups) > 1 else cached[0]
        )

    @torch.no_grad()
    def _compute_targets(
        self, images: Tensor, teacher_indices: Sequence[int] | None = None
    ) -> Tensor:
        targets = []
        for index in teacher_indices or range(len(self.teachers)):
            model = self.teachers[index]
            logits = model(resize_batch(images, model.preprocessing.size)).to(images)
            if model.logit_offsets is not None:  # A balanced teacher teaches its balanced logits.
                logits = logits - model.logit_offsets.to(logits)
            targets.append(
                self.task.soften(logits[:, self._class_indices[index]], self.temperature)
            )
        return self.task.averaging.average(torch.stack(targets), 0)

    def __call__(
        self, images: Tensor, logits: Tensor, label_loss: Tensor, indices: Tensor | None = None
    ) -> Tensor:
        """Blend the loss on the labels with each image's divergence from the teacher."""
        targets = (
            self._compute_targets(images)
            if self._cached_targets is None
            else self._cached_targets[indices]
        )
        divergence = self.task.compute_divergence(
            self.task.soften(logits, self.temperature), targets
        )
        return (1 - self.weight) * label_loss + self.weight * self.temperature**2 * divergence
