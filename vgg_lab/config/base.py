"""The base class of all configs, and the types that they share."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo

from vgg_lab.utils.errors import UnknownKeyError, UserError

RESUMABLE = "A resumed run may change this setting."  # a mark for `Annotated`


class BaseConfig(BaseModel):
    """A config that is validated on construction. An invalid value raises `UserError`."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True, allow_inf_nan=False)
    prefix: ClassVar[str] = ""  # what users type before these keys, such as "data."

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise _convert_validation_error(error, self.prefix, values) from None

    @classmethod
    def list_resumable_keys(cls) -> Iterator[str]:
        """Return the dotted keys that a resumed run may change."""
        for name, field in cls.model_fields.items():
            if RESUMABLE in field.metadata:
                yield cls.prefix + name
            elif isinstance(field.annotation, type) and issubclass(field.annotation, BaseConfig):
                yield from field.annotation.list_resumable_keys()


def _convert_validation_error(
    error: ValidationError, prefix: str, values: dict[str, Any]
) -> UserError:
    """Turn pydantic's report into one sentence about the first key that is wrong."""
    errors = error.errors()
    for detail in errors:
        if isinstance(cause := detail.get("ctx", {}).get("error"), UserError):
            return cause
        if detail["type"] == "extra_forbidden":
            return UnknownKeyError(f"{prefix}{detail['loc'][0]}")
    name = str(errors[0]["loc"][0])
    if name not in values:
        return UserError(f"The key {prefix}{name} is missing.")
    messages = (detail["msg"] for detail in errors if detail["loc"][0] == name)
    requirements = dict.fromkeys(text.removeprefix("Input should be ") for text in messages)
    return UserError(f"{prefix}{name}={values[name]} must be {', or '.join(requirements)}.")


def require_value(description: str) -> AfterValidator:
    """Mark a key that has no default. `description` is of the value that the user must give."""

    def check(value: Any, info: ValidationInfo) -> Any:
        if value in (None, "", []):
            raise UserError(f"Missing {info.field_name}=. Give {description}.")
        return value

    return AfterValidator(check)


def as_list(names: str | list[str] | None) -> list[str]:
    """Return a setting that is one name, several or none, as a list."""
    return [names] if isinstance(names, str) else names or []


Count = Annotated[int, Field(ge=1)]
NonNegative = Annotated[float, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Names = str | list[str] | None
TaskName = Literal["multiclass", "multilabel", "regression"] | None
Probability = Annotated[float, Field(gt=0, le=1)]
ClassValues = Probability | dict[str | int, Probability] | None  # one value, or one by class name
Component = dict[str, Any]  # a `_target_` and its arguments, for Hydra's `instantiate`
WEIGHTS = "a run directory, a checkpoint or state-dict file, or a pretrained name such as vgg16"


class DeviceConfig(BaseConfig):
    """Where a command computes. `vgg_lab.utils.hardware` checks these against the machine."""

    prefix = "trainer."
    accelerator: Annotated[str, RESUMABLE]
    """`auto` takes a GPU if there is one. Or `cpu`, `gpu`, `cuda` or `mps`."""
    precision: Annotated[str | int, RESUMABLE]
    """`auto` picks the fastest for the device. Or `32-true`, `bf16-mixed` or `16-mixed`."""


class ParallelDeviceConfig(DeviceConfig):
    """Where a command computes, if it can use several devices."""

    devices: Annotated[int | list[int] | Literal["auto"], RESUMABLE]
    """How many GPUs, or which. Without any, how many processes share the cores."""


class CommandConfig(BaseConfig):
    """What every command has."""

    no_effect: ClassVar[str] = ""  # matches keys that come with a group, but that it has no use for
    choices: dict[str, str | None]  # the option that was chosen in each of Hydra's groups


class WeightsConfig(CommandConfig):
    """What every command that loads a model has."""

    weights: Annotated[Names, require_value(WEIGHTS)]
    """A run directory, a file of weights, or a pretrained name such as `vgg16`."""
    preprocessing: str | dict[str, Any] | None
    """The input that another library's weights expect, such as `torchvision` or `caffe`."""
    imports: Annotated[Names, RESUMABLE]
    """Your own modules, whose classes the weights may name."""
