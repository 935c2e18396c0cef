"""The config of the train command."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from vgg_lab.config.base import (
    RESUMABLE,
    BaseConfig,
    Component,
    Count,
    Names,
    NonNegative,
    ParallelDeviceConfig,
    Seed,
    TaskName,
    WeightsConfig,
)
from vgg_lab.config.data import DataConfig
from vgg_lab.utils.errors import UserError

DEFAULT_LABEL_SMOOTHING = 0.1
CROSS_ENTROPY = {"_target_": "torch.nn.CrossEntropyLoss"}
# Arguments of Lightning's Trainer that the train command sets itself, and what to do instead.
_RESERVED = {
    "logger": "Add a logger as loggers.NAME.",
    "callbacks": "Add a callback as callbacks.NAME.",
    "plugins": "Saving and the start of ranks depend on the plugins that the command installs.",
    "enable_checkpointing": "A run always saves. checkpoint.minutes says how often.",
    "use_distributed_sampler": "The loader divides each batch among the ranks itself.",
    "default_root_dir": "Name the run's directory with hydra.run.dir.",
}


class LayerListConfig(BaseConfig):
    """A model from a layer list. `Architecture` checks the values. null is as in `weights=`."""

    prefix = "model."
    layers: list[int | str] | None
    """The layer list, such as `[64,64,M,128,M]`."""
    blocks: dict[str, Component] | None = None
    """Your own tokens for that list, each with a `_target_`."""
    batch_norm: bool | None = None
    """Whether batch norm follows each convolution."""
    width: float | None = None
    """Multiplies the width of every convolution and hidden layer."""
    activation: str | None = None
    """`relu`, `gelu` or `silu`."""
    pool: str | None = None
    """How the last map reaches the head: `flatten`, `avg`, `max` or `multiscale`."""
    hidden: list[int] | None = None
    """The widths of the fully connected layers before the last."""
    dropout: float | None = None
    """The dropout after each of those."""
    init: str
    """The initial weights: `identity`, `he`, `glorot` or `paper`."""

    def get_architecture_kwargs(self) -> dict[str, Any]:
        """Return the arguments for `Architecture` that these settings give."""
        return self.model_dump(exclude={"init"}, exclude_none=True)


def _parse_model_config(model: Any) -> Any:
    if not isinstance(model, dict):
        return model
    if ("layers" in model) == ("_target_" in model):
        raise UserError(
            "A model has either model.layers or model._target_. For a class of your own, "
            "write: model=custom +model._target_=my_module.MyNet"
        )
    return LayerListConfig(**model) if "layers" in model else model


ModelConfig = Annotated[LayerListConfig | Component, BeforeValidator(_parse_model_config)]
Length = Annotated[Count | Literal[-1] | None, RESUMABLE]
Limit = Annotated[int | float | None, Field(ge=0)]


class TrainerConfig(ParallelDeviceConfig):
    """Arguments of Lightning's Trainer. Those that are not listed here are passed on to it."""

    model_config = ConfigDict(extra="allow")
    num_nodes: Annotated[Count, RESUMABLE]
    """The number of machines, each started with torchrun or srun."""
    strategy: Annotated[Literal["auto", "ddp", "ddp_find_unused_parameters_true"], RESUMABLE]
    """Several devices use DDP. The last choice suits a model with parameters that go unused."""
    max_epochs: Length
    """The length of the run. -1 sets no limit."""
    max_steps: Length
    """The same in optimizer steps."""
    max_time: Annotated[float | None, Field(gt=0), RESUMABLE]  # in seconds, once it is checked
    """Save and stop after this many seconds of training. `DD:HH:MM:SS` works too."""
    accumulate_grad_batches: Annotated[Count, RESUMABLE]
    """Divide each batch into this many parts, to save memory."""
    gradient_clip_val: Annotated[NonNegative | None, RESUMABLE]
    """The largest norm of the gradient."""
    sync_batchnorm: Annotated[bool, RESUMABLE]
    """Whether batch norm takes its statistics over all GPUs."""
    deterministic: Annotated[bool | Literal["warn"], RESUMABLE]
    """Whether torch may use only algorithms that repeat exactly."""
    limit_train_batches: Annotated[int | float | None, Field(gt=0)]
    """Use only this number, or this fraction, of each epoch's batches."""
    limit_val_batches: Limit
    """The same for validation."""
    limit_test_batches: Annotated[Limit, RESUMABLE]
    """The same for the test. 0 leaves the test set untouched."""
    log_every_n_steps: Annotated[Count, RESUMABLE]
    """The steps between the points of the training curves."""
    fast_dev_run: bool | int
    """Run one batch of each kind, to check that everything works."""

    @property
    def is_unbounded(self) -> bool:
        """Whether neither epochs nor steps limit the run."""
        return {self.max_epochs, self.max_steps} <= {None, -1}

    @field_validator("max_time", mode="before")
    @classmethod
    def _parse_max_time(cls, time: Any) -> Any:
        units = {"weeks": 604800, "days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}
        if isinstance(time, str) and re.fullmatch(r"\d+:\d+:\d+:\d+", time):
            time = dict(zip(list(units)[1:], map(int, time.split(":")), strict=True))
        if isinstance(time, dict) and time.keys() <= units.keys():
            return sum(units[unit] * count for unit, count in time.items())
        if isinstance(time, str | dict):
            raise UserError(f"trainer.max_time={time} must be a number of seconds, or DD:HH:MM:SS.")
        return time

    @model_validator(mode="after")
    def _check_reserved_arguments(self) -> Self:
        extra_keys = (self.model_extra or {}).keys()
        for key in extra_keys & _RESERVED:
            raise UserError(f"trainer.{key} cannot be set. {_RESERVED[key]}")
        if extra_keys & {"min_epochs", "min_steps"} and self.max_steps not in (None, -1):
            raise UserError(
                "trainer.min_epochs and min_steps cannot be used with trainer.max_steps."
            )
        return self


class CheckpointConfig(BaseConfig):
    prefix = "checkpoint."
    minutes: Annotated[NonNegative, RESUMABLE]
    """The time between saves within an epoch."""
    select: Literal["best", "last"]
    """Whether `best.ckpt` holds the epoch that validated best, or the last."""


class HealthConfig(BaseConfig):
    prefix = "health."
    patience: Annotated[Count | None, RESUMABLE]
    """How many steps a model may stay at chance before its run is stopped."""


class LocalizationConfig(BaseConfig):
    prefix = "localization."
    per_class: bool = True
    """Whether a localization model predicts a box for each class, or one for all."""
    box_weight: NonNegative = 10.0
    """The weight of the boxes' loss, beside that of the classes."""


class DistillationConfig(BaseConfig):
    prefix = "distillation."
    weight: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The fraction of the loss that comes from the teacher."""
    temperature: Annotated[float, Field(gt=0)] = 4.0
    """How much the teacher's and the student's probabilities are softened."""
    cache: bool = False
    """Whether the teacher scores each training image once, instead of each crop."""


class TrainConfig(WeightsConfig):
    """Everything that decides what a run learns, and where it runs."""

    weights: str | None
    """Start from the layers of these weights that fit: a run, a file or a pretrained name."""
    task: TaskName
    """What the labels are. By default they decide, where that is unambiguous."""
    model: ModelConfig
    data: DataConfig
    loss: Component
    """A group, or a `_target_` that is called with the logits and the targets."""
    optimizer: Component
    """A group, or a `_target_` that takes parameter groups. `optimizer.lr` is its learning rate."""
    scheduler: Component
    """A group, or a `_target_`. `scheduler.warmup` is a fraction of the run."""
    module: Component
    """A subclass of `Classifier`, as a `_target_`."""
    trainer: TrainerConfig
    seed: Seed
    """Decides the initial weights, the order, the augmentation and the dropout."""
    freeze: str | None
    """The last layer that stays as it is. `copied` freezes the layers that came from `weights=`."""
    trunk_lr_scale: NonNegative
    """What the convolutions' learning rate is multiplied by."""
    label_smoothing: Annotated[float | None, Field(ge=0, lt=1)]
    """An argument of the default loss, for which it is 0.1 in multiclass tasks."""
    balance_classes: bool | Literal["auto"]
    """Whether to weight each class by the inverse of its count. `auto` does so from 4:1."""
    progressive_resizing: list[Annotated[float, Field(gt=0, le=1)]] | None
    """The crops' sides as fractions of `data.image_size`, for equal parts of the run: `[0.5,1]`."""
    repeat_hard_images: bool
    """Whether an epoch takes the images that the model found hard twice, in place of easy ones."""
    teacher: Names
    """Weights to distil from, or a list of them."""
    distillation: DistillationConfig
    speedup: Annotated[float | None, Field(gt=1)]
    """For `experiment=compress`: how many times fewer multiply-adds the new model has."""
    ranking: Component | None = None
    """For `experiment=compress`: a group or a `_target_` that ranks the channels."""
    early_stopping: Count | None
    """Stop after this many epochs without a lower validation loss."""
    ema: Annotated[float | None, Field(ge=0, lt=1)]
    """The decay of an average of the weights, which is then validated and kept."""
    compile: Annotated[bool | Literal["auto"], RESUMABLE]
    """Whether to apply `torch.compile` to the model. `auto` does so for long runs on a GPU."""
    cuda_graphs: Annotated[bool | Literal["auto"], RESUMABLE] = "auto"
    """Whether to replay training steps as CUDA graphs. With `true`, an eager run is an error."""
    localization: LocalizationConfig | None
    objective: str | None
    """The validation metric that chooses `best.ckpt` and ranks a sweep. Any `val/NAME` works."""
    checkpoint: CheckpointConfig
    health: HealthConfig
    callbacks: dict[str, Component | None]
    """A group (`default`, `none`), plus Lightning callbacks, each with a name and a `_target_`."""
    loggers: dict[str, Component | None]
    """Lightning loggers beside TensorBoard, in the same form."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        has_boxes = self.localization is not None
        if has_boxes != (self.data.source == "boxes"):
            raise UserError(
                "data=boxes and localization, which experiment=localize sets, go together."
            )
        if has_boxes and self.task:
            raise UserError(f"task={self.task} cannot be used with localization.")
        if has_boxes:
            self.objective = self.objective or "localization_error"
        if self.loss != CROSS_ENTROPY and self.label_smoothing:
            raise UserError(
                f"label_smoothing={self.label_smoothing} is an argument of the default loss. Set "
                "it to null, and set loss.label_smoothing if your loss has such an argument."
            )
        if has_boxes and self.teacher:
            raise UserError(
                "teacher= is for classifiers, and this run trains a localization model."
            )
        if self.trainer.max_epochs is None and self.trainer.max_steps in (None, -1):
            self.trainer.max_epochs = None if self.trainer.max_time else 1000  # as in Lightning
        if not self.teacher and self.distillation != DistillationConfig():
            raise UserError("The distillation.* keys need teacher=.")
        if self.preprocessing and not (self.weights or self.teacher):
            raise UserError("preprocessing= describes the file in weights=, but none is named.")
        return self

    @model_validator(mode="after")
    def _check_resizing(self) -> Self:
        if (scales := self.progressive_resizing) is None:
            return self
        if scales[-1:] != [1]:
            raise UserError(
                "progressive_resizing must end in 1, the size that the model is tested at."
            )
        if self.trainer.is_unbounded:
            raise UserError(
                "Set trainer.max_epochs or trainer.max_steps, or progressive_resizing=null."
            )
        if self.freeze or self.localization:
            key = "freeze" if self.freeze else "A localization model"
            raise UserError(f"{key} needs crops of one size. Set progressive_resizing=null.")
        return self

    @model_validator(mode="after")
    def _check_compression(self) -> Self:
        if self.distillation.cache and (self.data.augment.mixup or self.data.augment.cutmix):
            raise UserError("A teacher must see mixed images. Add distillation.cache=false.")
        if (self.speedup is None) != (self.ranking is None):
            raise UserError("experiment=compress and a budget such as speedup=12 go together.")
        changes_model = not isinstance(self.model, LayerListConfig) or (
            self.model.get_architecture_kwargs() or self.model.init != "identity"
        )
        if self.speedup and (changes_model or self.data.mean or self.data.std):
            raise UserError("Compression takes model.*, data.mean and data.std from weights=.")
        if self.speedup and self.data.resize and not self.data.image_size:
            raise UserError("Compression chooses the size, so data.resize needs data.image_size.")
        return self
