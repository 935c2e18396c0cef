"""The LightningModule."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol, Self

import numpy as np
import torch
from lightning.pytorch.callbacks import ModelPruning
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.optim import Optimizer

from vgg_lab.backends.cpu.winograd import optimize_convolutions
from vgg_lab.backends.cuda_graph import supports_graphs
from vgg_lab.checkpoints.format import describe
from vgg_lab.checkpoints.loading import load_model
from vgg_lab.checkpoints.migrations import KEY, migrate_checkpoint
from vgg_lab.data.batch import Batch
from vgg_lab.data.datamodule import ImageDataModule
from vgg_lab.evaluation.accumulator import PredictionAccumulator
from vgg_lab.models.base import ImageModel
from vgg_lab.models.layers import Whiten
from vgg_lab.models.preprocessing import Preprocessing
from vgg_lab.models.pruning import match_masks
from vgg_lab.models.vgg import VGG
from vgg_lab.models.wrapper import ModuleWrapper
from vgg_lab.runs.metrics import compute_monitored_score, parse_objective
from vgg_lab.tasks.inference import attach_predictor
from vgg_lab.tasks.registry import get_task
from vgg_lab.tasks.vector import VectorTask
from vgg_lab.training.cuda_graphs.runner import StepGraphRunner
from vgg_lab.training.cuda_graphs.step import compute_norms
from vgg_lab.training.distillation import Distillation
from vgg_lab.training.freezing import freeze_layers, store_features
from vgg_lab.training.losses import FocalLoss, call_loss
from vgg_lab.training.metrics import TrainingMetrics
from vgg_lab.training.muon import Muon
from vgg_lab.training.optimization import OptimizedModule
from vgg_lab.training.schedules import Schedule
from vgg_lab.utils.errors import UserError, require_number
from vgg_lab.utils.sizes import (
    count_pixels,
)

# The attributes that `compute_loss` reads, apart from those that a subclass adds.
_STEP_ATTRIBUTES = {"loss", "training", "_parameters", "_buffers"}


class StepObserver(Protocol):
    """Accumulates a statistic of each training batch on the device, also in a CUDA graph."""

    state: Tensor  # updated in place

    def update(self, logits: Tensor, batch: Batch) -> None:
        """Update `state` with tensor operations only."""


class Classifier(OptimizedModule):
    """Trains a model on an `ImageDataModule`, or on any loader of (images in [0, 1], labels).

    To change the training step, subclass it and override `losses`.

    Args:
        model: A model from `build_model` or `load_model`, or any module from images to logits.
        optimizer: Takes parameter groups, as `functools.partial(torch.optim.SGD, lr=0.01)` does.
        schedule: One of `vgg_lab.training.schedules`, or a callable that takes the optimizer and
            returns a torch scheduler. By default the learning rate decays linearly to zero.
        label_smoothing: An argument of the multiclass task's default loss, cross-entropy.
        balance_classes: Whether to weight each class by the inverse of its frequency.
        freeze: The name of the last frozen layer.
        trunk_lr_scale: The factor on the backbone's learning rate.
        loss: Takes logits and targets, and returns one value for each image, or their mean. For
            multilabel and regression, it may also return one for each output.
        distillation: The teachers to learn from, in addition to the labels.
        objective: The validation metric that ranks epochs.
        cuda_graphs: Whether to replay training steps as CUDA graphs. "auto" does so where it can.
    """

    def __init__(
        self,
        net: nn.Module,
        optimizer: Callable[..., Optimizer] = Muon,
        schedule: Schedule | Callable[..., Any] | None = None,
        label_smoothing: float | None = None,
        balance_classes: bool = False,
        freeze: str | None = None,
        trunk_lr_scale: float = 1.0,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        distillation: Distillation | None = None,
        objective: str | None = None,
        cuda_graphs: bool | Literal["auto"] = "auto",
    ) -> None:
        super().__init__(optimizer, schedule, trunk_lr_scale)
        if loss is not None and label_smoothing:
            raise UserError("label_smoothing is an argument of the default loss, not of your own.")
        require_number("label_smoothing", label_smoothing or 0, 0, 0.99)
        if not isinstance(model := net, ImageModel):  # A bare module gets unnormalised images.
            model = ModuleWrapper(model, Preprocessing(1, 1, (0, 0, 0), (1, 1, 1)), [])
        optimize_convolutions(model)
        model.check_unchanged()
        self.net, self.task = attach_predictor(model.train()), get_task(model)
        self.frozen_layers = freeze_layers(model, freeze)
        self.task.reject_unsupported(
            {"label_smoothing": label_smoothing, "balance_classes": balance_classes}
        )
        if isinstance(loss, FocalLoss | nn.CrossEntropyLoss) and isinstance(self.task, VectorTask):
            raise UserError(
                f"loss: {type(loss).__name__} has no meaning for task={self.task.name}."
            )
        self.loss = self.task.build_loss(label_smoothing) if loss is None else loss
        if distillation:
            distillation.set_student_task(self.task)
        self.balance_classes, self.distillation = balance_classes, distillation
        self.objective, self.cuda_graphs = objective, cuda_graphs
        self.class_weights: Tensor | None
        self.register_buffer("class_weights", None, persistent=False)
        self.accumulator = PredictionAccumulator()
        self.evaluation_result: Any = None  # of the latest validation or test
        self._task_metrics: dict[str, Any] = {}  # of that result
        self._evaluated_count: int | None = None  # the images in the batch that is being evaluated
        self._is_observed = False  # whether the schedule has seen the latest validation
        self.keeps_features = False  # whether the frozen layers' cached outputs outlive the fit
        self.train_metrics = TrainingMetrics(torch.device("cpu"))
        self.step_observers: dict[str, StepObserver] = {}
        self.graph_runner: StepGraphRunner | None = None
        self._replayed_norms: dict[str, Tensor] | None = None  # if a graph took the latest step
        self._base_attributes = {*vars(self), "_base_attributes", "forward"} - _STEP_ATTRIBUTES

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """Load a module as Lightning does. Without `net=`, the model is rebuilt from the file."""
        if "net" not in kwargs:
            kwargs["net"] = load_model(checkpoint_path)
        kwargs.setdefault("weights_only", True)
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def forward(self, inputs: Tensor, after: str | None = None) -> Tensor:
        """Return the outputs for images, or for the cached output of the frozen layer `after`."""
        return self.task.forward(inputs, after)

    def compile_model(self) -> None:
        """Compile the forward pass only. `compile` would also trace the metrics, repeatedly."""
        self.forward = torch.compile(self.forward)  # type: ignore[method-assign]

    @property
    def log_interval(self) -> int:
        return max(self.trainer.log_every_n_steps, 1)  # type: ignore[attr-defined]

    def setup(self, stage: str) -> None:
        model, data = self.net, self.data
        model.check_unchanged()
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if any(isinstance(callback, ModelPruning) for callback in callbacks):
            for weight in model.parameters():  # torch's pruning fails on channels-last weights.
                weight.data = weight.data.contiguous()
        if stage == "fit":  # The calibration belongs to weights that are about to change.
            model.reset_calibration()
        if data is not None:
            self._match_data(data, is_training=stage == "fit")
            if stage == "fit":
                self._prepare_training(data)
        elif self.balance_classes or (self.distillation and self.distillation.cache):
            option = "balance_classes" if self.balance_classes else "A teacher's cache"
            raise UserError(f"{option} needs an ImageDataModule, which indexes the images.")
        elif stage == "fit":
            model.record_external_loader()

    def _match_data(self, data: ImageDataModule, is_training: bool) -> None:
        model = self.net
        data.add_training_history(model.trained_on)
        if isinstance(model, ModuleWrapper) and not model.class_names:  # a bare module
            model.class_names, model.preprocessing = data.class_names, data.preprocessing
        if data.task != model.task_name.replace("localization", "multiclass"):
            raise UserError(
                f"The model has task={model.task_name}, but the data has task={data.task}. "
                "Give the same task to ImageDataModule and to build_model or load_model."
            )
        class_count, size = len(model.class_names), model.preprocessing.size
        if (data.num_classes, data.image_size) != (class_count, size):
            raise UserError(
                f"The model has {class_count} classes at {size} pixels, but the data has "
                f"num_classes={data.num_classes} and image_size={data.image_size}."
            )
        data.match_model(model, is_training)

    def _prepare_training(self, data: ImageDataModule) -> None:
        """Compute what depends on the training images: class weights, whitening and caches."""
        model = self.net
        model.class_names, model.trained_on = data.class_names, data.describe()
        self.task.prepare_model(data.get_split("train"))
        if self.balance_classes:
            counts = data.get_split("train").count_by_class()
            weights = counts.sum() / np.count_nonzero(counts) / counts.clip(min=1)
            self.class_weights = torch.from_numpy(weights).float()
        for layer in model.modules():
            if isinstance(layer, Whiten) and not layer.fitted:
                # setup() runs before the strategy moves the model to self.device.
                images = data.sample(max(8, 2**21 // count_pixels(data.image_size))).images
                layer.fit(model.normalize(images.to(model.normalize.mean.device)))
        if self.distillation and self.distillation.cache:
            self.distillation.store(data, self.trainer)
        data.cached_features.clear()
        # A teacher needs the images, so their features cannot replace them.
        if isinstance(model, VGG) and self.frozen_layers and not self.distillation:
            model.to(self.trainer.strategy.root_device).eval()
            store_features(
                model, model.find_cache_layer(self.frozen_layers[-1]), data, self.trainer
            )
            model.train()

    def teardown(self, stage: str) -> None:
        self.graph_runner, self._replayed_norms, self.step_observers = None, None, {}
        if self.data is not None and not self.keeps_features:
            self.data.cached_features.clear()

    def on_train_start(self) -> None:
        super().on_train_start()
        self.train()
        for name in self.frozen_layers:
            self.net.get_submodule(f"layers.{name}").eval()
        if self.distillation:
            self.distillation.prepare(self.net.class_names, self.device)
        self.train_metrics = TrainingMetrics(self.device, "top1" in self.task.metric_names)
        self.step_observers["metrics"] = self.train_metrics
        if self.cuda_graphs and supports_graphs(self.device):
            is_required = self.cuda_graphs is True
            self.graph_runner = StepGraphRunner(self, is_required, self._base_attributes)
        elif self.cuda_graphs is True:
            raise UserError(f"cuda_graphs=true needs a CUDA device, not {self.device}.")

    def on_train_epoch_start(self) -> None:
        """Discard the previous validation metrics, because this epoch may have none."""
        for key in [key for key in self.latest_metrics if key.startswith("val/")]:
            del self.latest_metrics[key]

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if self.data is not None:  # Dropout depends on the position alone, so resuming is exact.
            microbatch_index = batch_idx % self.trainer.accumulate_grad_batches
            position = [self.data.seed, self.global_step, microbatch_index, self.global_rank]
            seed = int(np.random.SeedSequence(position).generate_state(1)[0])
            torch.default_generator.manual_seed(seed)
            if self.device.type != "cpu":
                torch.get_device_module(self.device).manual_seed(seed)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch = Batch.from_tuple(batch)
        if self.graph_runner and (outputs := self.graph_runner.run_step(batch)):
            if self.graph_runner.includes_update:
                self._replayed_norms = outputs.gradient_norms
            return outputs.attach_gradients()
        return self.compute_loss(batch)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._replayed_norms is None:
            super().backward(loss, *args, **kwargs)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        if self._replayed_norms is None:
            super().optimizer_zero_grad(epoch, batch_idx, optimizer)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, closure: Any = None
    ) -> None:  # type: ignore[override]
        """Skip the optimizer if `closure`, which calls `training_step`, has replayed it."""
        runner, self._replayed_norms = self.graph_runner, None
        if not (runner and runner.is_enabled and runner.includes_update):
            return super().optimizer_step(epoch, batch_idx, optimizer, closure)
        assert self.device_learning_rates is not None
        self.device_learning_rates.update(optimizer)
        loss = closure()
        if self._replayed_norms is None:
            super().optimizer_step(epoch, batch_idx, optimizer, lambda: loss)

    def get_gradient_norms(self) -> dict[str, Tensor]:
        """Return the weights' gradient norms in the latest step, which may have been a replay."""
        return self._replayed_norms or compute_norms(self.net)

    def get_step_state(self) -> list[Tensor]:
        """Return the tensors, other than parameters and buffers, that `compute_loss` updates."""
        return [observer.state for observer in self.step_observers.values()]

    def compute_loss(self, batch: Batch) -> Tensor:
        """Run the forward pass of a training step, eagerly or under capture."""
        if not isinstance(outputs := self(batch.images, batch.after), Tensor):
            raise UserError(
                f"In training the model must return only logits, not a {type(outputs).__name__}. "
                "For a torchvision model, add +model.aux_logits=false."
            )
        logits, losses = self.losses(outputs.float(), batch)
        for observer in self.step_observers.values():
            observer.update(logits.detach(), batch)
        return losses.mean() * batch.loss_weight

    def losses(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the logits, and the training loss of each image or their mean.

        Args:
            outputs: The model's outputs for the batch, in fp32.
            batch: Has `images` and `labels`.
        """
        return self.task.compute_losses(outputs, batch, self._compute_label_losses)

    def _compute_label_losses(self, logits: Tensor, batch: Batch) -> Tensor:
        loss = functools.partial(call_loss, self.loss)
        losses = self.task.apply_loss(loss, logits, batch, self.class_weights)
        if self.distillation:
            losses = self.distillation(batch.images, logits, losses, batch.indices)
        return losses

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        trainer, accumulation = self.trainer, self.trainer.accumulate_grad_batches
        if outputs and (loss := outputs.get("loss")) is not None:
            self.train_metrics.add_loss(loss, accumulation)
        is_due = (batch_idx + 1) % accumulation == 0 and self.global_step % self.log_interval == 0
        if 2 * (-self.schedule_step % self.steps_per_epoch) < self.log_interval:
            is_due = False  # The epoch's last point would be the mean of too few steps.
        if self.global_step >= self.total_steps:
            trainer.should_stop = True  # This makes Lightning validate the last weights.
        if is_due or trainer.should_stop or batch_idx + 1 == trainer.num_training_batches:
            metrics = self.train_metrics.compute_and_reset(trainer.strategy)
            self.record(metrics | {"train/learning_rate": self.current_lr})
            self.log_dict(metrics, logger=False)  # for callbacks that monitor them

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        batch = Batch.from_tuple(batch)
        scores, boxes = self.task.decode(self(batch.images, batch.after))
        columns = self.task.build_columns(scores, batch.labels, boxes)
        self.accumulator.update(columns, batch.indices, is_padding=not batch.loss_weight)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int) -> Any:
        outputs = self.net(batch if isinstance(batch, Tensor) else batch[0])
        return outputs if getattr(batch, "loss_weight", 1) else None  # None for a padding batch

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Average a `val/` or `test/` metric over all ranks, and count each image once."""
        if name.startswith(("val/", "test/")) and not kwargs.get("rank_zero_only"):
            kwargs["sync_dist"] = True
            if self._evaluated_count is not None:
                # Lightning averages this integer over the ranks, which must leave no remainder.
                kwargs["batch_size"] = self._evaluated_count * self.trainer.world_size
        super().log(name, value, *args, **kwargs)

    def on_validation_batch_start(self, batch: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(batch, Batch):
            self._evaluated_count = len(batch.labels) if batch.loss_weight else 0

    on_test_batch_start = on_validation_batch_start

    def on_validation_epoch_end(self) -> None:
        self._finish_evaluation("val")
        self._is_observed = False
        self._observe_objective()

    def on_validation_end(self) -> None:
        self._observe_objective()  # A subclass may log the objective after the call above.

    def _observe_objective(self) -> None:
        if self.trainer.state.fn == "fit" and not (
            self.trainer.sanity_checking or self._is_observed
        ):
            metrics = self.compute_metrics("val")
            self.latest_metrics |= {f"val/{key}": metrics[key] for key in metrics if key != "count"}
            if self.objective is None or parse_objective(self.objective)[0] in metrics:
                self.schedule.observe(compute_monitored_score(metrics, self.objective)[0])
                self._is_observed = True

    def on_test_epoch_end(self) -> None:
        self._finish_evaluation("test")

    def compute_metrics(self, split: str) -> dict[str, Any]:
        """Return the metrics of the latest evaluation, with those that user code has logged."""
        logged, prefix = self.trainer.callback_metrics, f"{split}/"
        custom = {
            k.removeprefix(prefix): float(v) for k, v in logged.items() if k.startswith(prefix)
        }
        names = [name for name in custom if name not in self.task.metric_names]
        return self._task_metrics | {name: custom[name] for name in names}

    def record(self, metrics: Mapping[str, float]) -> None:
        """Log against the optimizer step, which is the same on any number of devices."""
        self.latest_metrics |= metrics
        for logger in self.loggers:
            logger.log_metrics(dict(metrics), step=self.global_step)

    def _finish_evaluation(self, split: str) -> None:
        self.evaluation_result = self.task.build_result(*self.accumulator.pop_rows())
        ground_truth = self.data.get_split(split) if self.data else None
        metrics = self._task_metrics = self.task.compute_metrics(
            self.evaluation_result, ground_truth
        )
        self._evaluated_count = None
        if not self.trainer.sanity_checking:
            values = {f"{split}/{key}": value for key, value in metrics.items() if key != "count"}
            if is_fitting := self.trainer.state.fn == "fit":
                self.record(values)
            # This is for callbacks. The ranks already agree, and a maximum does not round.
            logger = False if is_fitting else None
            self.log_dict(values, logger=logger, sync_dist=True, reduce_fx="max")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY] = describe(self.net) | {"data": self.data and self.data.describe()}
        checkpoint["freeze"] = self.frozen_layers[-1] if self.frozen_layers else None
        if prune.is_pruned(self) and "current_model_state" not in checkpoint:
            checkpoint["state_dict"] = self.state_dict()  # ModelPruning would drop the masks.

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate_checkpoint(checkpoint)  # A user's Trainer reads the file with Lightning's loader.
        super().on_load_checkpoint(checkpoint)
        for name in ("output_scale", "output_shift"):  # The weights are relative to these.
            if values := checkpoint.get(KEY, {}).get(name):
                setattr(self.net, name, torch.tensor(values).to(self.net.normalize.mean.device))
        match_masks(self, checkpoint["state_dict"])
