"""The config of every command but train."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, NonNegativeInt

from vgg_lab.config.base import (
    ClassValues,
    CommandConfig,
    Count,
    DeviceConfig,
    Names,
    NonNegative,
    ParallelDeviceConfig,
    Seed,
    TaskName,
    WeightsConfig,
    require_value,
)
from vgg_lab.config.data import DataConfig, EvaluationDataConfig
from vgg_lab.config.train import ModelConfig, TrainConfig

Images = Annotated[Names, require_value("a file, a directory, a glob, or a list of these")]
Scales = int | list[int] | None
ImageSize = Annotated[int, Field(ge=16, le=4096)]


class EvaluateConfig(WeightsConfig):
    no_effect = r"data\.(augment|transforms|fold|gpu_decoding|resize_mode).*"
    data: EvaluationDataConfig
    split: Literal["train", "val", "test", "all"] | None
    """By default `test`, or else `val`, or else all of a directory without splits."""
    protocol: str
    """The views of each image: `center`, `six_views`, `dense`, `multicrop` or `both`."""
    scales: Scales
    """The lengths of the short side to test at. By default, the model's own."""
    limit: Count | None
    """Score only this many images, taken evenly from the split."""
    recall: ClassValues
    """Choose thresholds on `val` that reach this recall. `{NAME:0.95}` names the class."""
    precision: ClassValues
    """The same for a precision."""
    trainer: ParallelDeviceConfig


class PredictConfig(WeightsConfig):
    images: Images
    """Files, directories or globs."""
    protocol: str
    """The views of each image: `center`, `six_views`, `dense`, `multicrop` or `both`."""
    scales: Scales
    """The lengths of the short side to test at. By default, the model's own."""
    threshold: ClassValues
    """The probability from which a class is predicted, or `{NAME:0.3}`. By default, as stored."""
    trainer: DeviceConfig


class ExportConfig(WeightsConfig):
    format: Literal["onnx", "pt2", "torchvision"]
    """ONNX, a `torch.export` program, or a state dict for torchvision's VGG."""
    int8: bool
    """Whether to quantise an ONNX file to 8 bits."""
    images: Names
    """Images to calibrate and check with. For int8 the default is the run's own."""
    threshold: ClassValues
    """The probability from which a class is predicted, or `{NAME:0.3}`. By default, as stored."""
    pipeline: bool
    """Whether the ONNX file takes a uint8 image of any size, and returns labels."""


class FeaturesConfig(WeightsConfig):
    images: Images
    """Files, directories or globs."""
    layers: Names
    """The layers to write. By default, what the last layer reads."""
    pool: Literal["avg", "max", "none"] | None
    """How a map is reduced over its positions. By default it is averaged."""
    descriptor: Literal["average", "stack"] | None
    """Write the paper's descriptor, with its scales averaged or stacked."""
    scales: Scales
    """The lengths of the short side for that descriptor."""
    svm: bool
    """Whether to fit and score a linear SVM. The images must then be labelled."""
    trainer: DeviceConfig


class SummaryConfig(CommandConfig):
    model_config = ConfigDict(extra="ignore")  # for an experiment's keys about training
    no_effect = r"(?!(model|experiment|classes|picture|hydra)\b|data$|data\.(image_size|source)).*"
    model: ModelConfig
    data: DataConfig
    classes: Count | None
    """The number of classes, where the data does not say."""
    picture: str | None
    """A PNG file in which to draw the model."""


class CheckDataConfig(WeightsConfig):
    no_effect = r"data\.(batch_size|gpu_decoding|mean|std|augment\.views)"
    weights: str | None
    """A model whose features rank the likely label errors. A run also supplies the data."""
    task: TaskName
    """What the labels are. By default they decide, where that is unambiguous."""
    data: DataConfig
    seed: Seed
    """Decides the augmentation that is drawn."""
    trainer: DeviceConfig


class ExplainConfig(WeightsConfig):
    images: Images
    """Files, directories or globs."""
    label: str | int | None
    """The class to explain. By default, the predicted one."""
    layer: str | None
    """The layer whose channels to draw."""
    trainer: DeviceConfig


class StylizeConfig(WeightsConfig):
    content: Annotated[str | None, require_value("the image to paint")]
    """The image to paint."""
    style: Annotated[str | None, require_value("the image whose style to take")]
    """The image whose style to take."""
    size: ImageSize
    """The long side of the result."""
    steps: Count
    """The optimizer's steps at each resolution."""
    strength: NonNegative
    """The weight of the style against the content."""
    keep_colors: bool
    """Whether to keep the image's own colours."""
    content_layer: str | None
    """The layer that holds the content. By default `relu4_2`."""
    style_layers: Names
    """The layers that hold the style. By default, each stage's first ReLU."""
    trainer: DeviceConfig


class DreamConfig(WeightsConfig):
    images: Names
    """The images to start from. Without any, it starts from noise."""
    layer: str | None
    """The layer to excite."""
    filter: NonNegativeInt | None
    """Excite only this channel of it."""
    size: ImageSize
    """The long side of the result."""
    steps: Count
    """The steps at each resolution."""
    octaves: Annotated[int, Field(ge=1, le=16)]
    """The number of resolutions."""
    seed: Seed
    """Decides the noise and the random shifts."""
    trainer: DeviceConfig


SCHEMAS: dict[str, type[CommandConfig]] = {
    "train": TrainConfig,
    "evaluate": EvaluateConfig,
    "predict": PredictConfig,
    "export": ExportConfig,
    "features": FeaturesConfig,
    "summary": SummaryConfig,
    "check_data": CheckDataConfig,
    "explain": ExplainConfig,
    "stylize": StylizeConfig,
    "dream": DreamConfig,
}
