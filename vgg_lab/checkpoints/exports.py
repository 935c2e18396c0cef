"""Reading exported files back, without running anything that is stored in them."""

import json
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vgg_lab.checkpoints.integrity import verify_onnx_checksum, verify_zip_checksums
from vgg_lab.checkpoints.migrations import KEY, migrate_description
from vgg_lab.models.base import restore_head
from vgg_lab.models.preprocessing import Preprocessing
from vgg_lab.utils.errors import UserError, import_extra
from vgg_lab.utils.hardware import count_cores_per_process


class OnnxModel:
    """An exported model on ONNX Runtime, called like the model that it came from."""

    task_name: str
    logit_offsets: Tensor | None

    def __init__(self, file: Path) -> None:
        runtime = import_extra("onnxruntime", "export")
        verify_onnx_checksum(file)
        options = runtime.SessionOptions()
        options.intra_op_num_threads = count_cores_per_process()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self.session = runtime.InferenceSession(file, options, ["CPUExecutionProvider"])
        except Exception as error:  # the runtime's errors share no narrower base
            raise UserError(f"Cannot read {file}: {error}") from None
        metadata = self.session.get_modelmeta().custom_metadata_map
        if KEY not in metadata:
            raise UserError(f"{file} was not exported by vgg-lab, so its preprocessing is unknown.")
        if self.session.get_inputs()[0].name != "images":
            raise UserError(f"{file} was exported with pipeline=true. Here, name its run instead.")
        description = migrate_description(json.loads(metadata[KEY]), file)
        self.class_names: list[str] = description["class_names"]
        self.preprocessing = Preprocessing(**description["preprocessing"])
        self.trained_on: dict[str, Any] | None = description.get("data")
        restore_head(self, description)

    def __call__(self, images: Tensor) -> Any:
        outputs = self.session.run(None, {"images": images.cpu().contiguous().numpy()})
        tensors = tuple(map(torch.from_numpy, outputs))
        return tensors if len(tensors) > 1 else tensors[0]


def read_program(file: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The description and weights in a .pt2 archive. `torch.export.load` would unpickle it."""
    from torch._export.serde.serialize import deserialize_scalar_type  # slow to import

    verify_zip_checksums(file)
    try:
        with zipfile.ZipFile(file) as archive:
            entries = {name.split("/", 1)[-1]: name for name in archive.namelist()}
            description = json.loads(archive.read(entries[f"extra/{KEY}"]))
            index = json.loads(archive.read(entries["data/weights/model_weights_config.json"]))
            state = {}
            for key, record in index["config"].items():
                raw = bytearray(archive.read(entries[f"data/weights/{record['path_name']}"]))
                meta = record["tensor_meta"]
                shape, strides = (
                    [n["as_int"] for n in meta[part]] for part in ("sizes", "strides")
                )
                dtype = deserialize_scalar_type(meta["dtype"])
                stored = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
                state[key] = stored.as_strided(shape, strides, meta["storage_offset"]["as_int"])
    except (zipfile.BadZipFile, KeyError, ValueError, RuntimeError) as error:
        raise UserError(f"{file} is damaged, or was not exported by vgg-lab: {error}") from None
    return migrate_description(description, file), state
