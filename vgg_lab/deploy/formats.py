"""Writing a model in each export format, and opening the result as its users would."""

import contextlib
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from vgg_lab.checkpoints.converters.foreign import to_torchvision
from vgg_lab.checkpoints.exports import OnnxModel
from vgg_lab.checkpoints.format import describe, write_file
from vgg_lab.checkpoints.loading import load_model
from vgg_lab.checkpoints.migrations import KEY
from vgg_lab.data.splits.dataset_splits import redact_description
from vgg_lab.data.transforms.resize import ResizePolicy
from vgg_lab.models.base import ImageModel
from vgg_lab.models.folding import fold_batch_norm
from vgg_lab.models.preprocessing import get_eval_preprocessing
from vgg_lab.models.vgg import require_vgg
from vgg_lab.tasks.registry import get_task
from vgg_lab.utils.errors import UserError, import_extra
from vgg_lab.utils.sizes import (
    Size,
    get_shape,
    scale_size,
)

SUFFIXES = {"onnx": ".onnx", "pt2": ".pt2", "torchvision": ".pth"}


def build_metadata(model: ImageModel, trained_on: dict[str, Any] | None) -> dict[str, str]:
    """Return what a program needs to use the file. The path of the training data stays private."""
    preprocessing = get_eval_preprocessing(model)
    size, resize = preprocessing.size, preprocessing.resize
    policy = ResizePolicy.from_preprocessing(preprocessing)
    rule = _describe_resize(policy, size, resize)
    return {
        KEY: json.dumps(describe(model) | {"data": redact_description(trained_on)}),
        "class_names": json.dumps(model.class_names),
        "task": model.task_name,
        "thresholds": json.dumps(model.thresholds),
        "image_size": json.dumps(size),
        "resize": str(resize),
        "resize_mode": policy.mode,
        "interpolation": policy.interpolation,
        "pad_color": json.dumps(policy.pad_color),
        "trained_with_flip": json.dumps(model.preprocessing.trained_with_flip),
        "white_level": str(model.preprocessing.white_level or ""),
        "resize_rule": f"{rule} ({policy.interpolation}); float RGB in [0, 1], NCHW",
    }


def _describe_resize(policy: ResizePolicy, size: Size, resize: int) -> str:
    frame, crop = ("x".join(map(str, get_shape(n))) for n in (scale_size(size, resize), size))
    scaling = {
        "crop": f"scale the image to cover {frame}",
        "stretch": f"resize the whole image to {frame}",
        "pad": f"scale the image to fit in {frame}, and centre it on RGB {policy.pad_color}",
    }[policy.mode]
    is_cropped = policy.mode == "crop" or frame != crop
    return f"{scaling}, then crop {crop} from the centre" if is_cropped else scaling


def write_onnx(model: ImageModel, file: Path, trained_on: dict[str, Any] | None = None) -> None:
    """Write a model as ONNX, with its batch norm folded and any batch size."""
    import_extra("onnxscript", "export")
    if sum(parameter.nbytes for parameter in model.parameters()) >= 2**31:
        raise UserError("An ONNX file holds at most 2 GB. Use format=pt2, or a smaller head.")
    folded = fold_batch_norm(model)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    outputs = get_task(model).output_names
    program = _export_program(folded)
    with _wrap_export_errors("to ONNX. Try format=pt2."):
        exported = torch.onnx.export(
            program,
            dynamic_shapes=({0: "batch"},),
            input_names=["images"],
            output_names=outputs,
            verbose=False,
        )
    assert exported is not None
    graph = exported.model.graph
    for node in (graph, *graph):  # these hold stack traces with paths of this machine
        node.metadata_props.clear()
    exported.model.metadata_props.update(build_metadata(folded, trained_on))
    exported.save(file, external_data=False)


def write_program(model: ImageModel, file: Path, trained_on: dict[str, Any] | None = None) -> None:
    """Write a model for `torch.export.load`."""
    folded = fold_batch_norm(model)
    program = _export_program(folded)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, file, extra_files=build_metadata(folded, trained_on))


def write_torchvision(
    model: ImageModel, file: Path, trained_on: dict[str, Any] | None = None
) -> None:
    """Write a state dict for torchvision's VGG."""
    write_file(
        to_torchvision(require_vgg(model, "format=torchvision"), redact_description(trained_on)),
        file,
    )


WRITERS = {"onnx": write_onnx, "pt2": write_program, "torchvision": write_torchvision}


def open_export(file: Path) -> Callable[[torch.Tensor], Any]:
    """A file that this process has just written, so `torch.export.load` can be trusted with it."""
    if file.suffix == ".pt2":
        with warnings.catch_warnings(action="ignore"):
            return torch.export.load(file).module()
    return OnnxModel(file) if file.suffix == ".onnx" else load_model(file)


@contextlib.contextmanager
def _wrap_export_errors(failure: str) -> Iterator[None]:
    """Return a user's own layers can do things that no exporter can follow."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's deprecations of its own internals
            yield
    except Exception as error:  # the exporters' errors share no narrower base
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"This model cannot be exported {failure}\n{cause}") from None


def _export_program(model: ImageModel) -> torch.export.ExportedProgram:
    example = torch.zeros(2, 3, *model.preprocessing.shape)
    with _wrap_export_errors("by torch.export. Does its forward branch on a tensor's values?"):
        return torch.export.export(
            model, (example,), dynamic_shapes=({0: torch.export.Dim("batch")},)
        )
