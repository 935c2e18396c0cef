"""Reading a VGG's layers from the keys of a PyTorch state dict.

Layers without tensors have no keys. They appear as gaps in a Sequential's indices, and in the
`_metadata` that `state_dict()` attaches. A model that neither determines is rejected.
"""

import re
from collections.abc import Mapping
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

from torch import Tensor

from vgg_lab.checkpoints.converters.assembly import ParsedLayer, Tensors
from vgg_lab.utils.errors import UserError

_TIMM_NAMES = {"pre_logits.fc1": "classifier.0", "pre_logits.fc2": "classifier.3"}
_TIMM_NAMES["head.fc"] = "classifier.6"
# Caffe's conv3_1, also as conv_3_1 or with Keras's name block3_conv1, and bn3_1 after it.
_STAGE_NAME = re.compile(r"(?:.*\.)?(?:conv|block|bn)_?(\d)_(?:conv)?(\d)")
_NORM_KEYS = {"running_mean", "running_var", "num_batches_tracked"}
# Branch names in the authors' code, in timm and in MMPreTrain.
_REPVGG = re.compile(
    r"(^|\.)(rbr_(dense|1x1|identity|reparam)|conv_kxk|reparam_conv|branch_(3x3|reparam))\."
)
# A loss module, or a loss's buffer, at any depth.
_LOSS = re.compile(
    r"(^|[._])(loss(es)?|criteri(on|a)|crit|b?ce|nll|(pos|class)_weights?)\d*([._]|$)", re.I
)


def group_by_module(state: Mapping[str, Any], file: Path) -> dict[str, Tensors]:
    """Group tensors by module name, without the prefixes of DDP and `torch.compile`."""
    modules: dict[str, Tensors] = {}
    for key, value in state.items():
        name, _, suffix = _strip_wrappers(str(key)).rpartition(".")
        if re.match(r"(net\.)?layers\.(conv\d+_\d+|whiten)$", name):
            raise UserError(
                f"{file} has a model's tensors but not its layer list, preprocessing or classes. "
                "Save it with Lightning's trainer.save_checkpoint, which keeps them all."
            )
        if _REPVGG.search(str(key)):
            raise UserError(
                f"{file} has the key {key}, so it is a RepVGG (or MobileOne) state dict. "
                "Loading those is not supported."
            )
        if _is_loss_state(str(key), state):
            continue
        if suffix not in {"weight", "bias", *_NORM_KEYS} or not isinstance(value, Tensor):
            raise UserError(f"{file} is not the state dict of a VGG: it has the key {key}.")
        modules.setdefault(_TIMM_NAMES.get(name, name), {})[suffix] = value
    return modules


def _is_loss_state(key: str, state: Mapping[str, Any]) -> bool:
    """Return whether `key` belongs to a loss module or its class weights."""
    if _strip_wrappers(key).startswith(("criterion", "loss")):
        return True
    if not isinstance(value := state[key], Tensor) or value.ndim > 1:
        return False
    module_name, _, tensor_name = key.rpartition(".")
    if tensor_name != "weight" and tensor_name not in ("bias", *_NORM_KEYS):
        return bool(_LOSS.search(key))
    if tensor_name != "weight" or f"{module_name}.bias" in state:
        return False
    if _LOSS.search(module_name):
        return True
    # Class weights under any other name. PReLU and RMSNorm also have one vector named `weight`.
    output_counts = {len(t) for t in state.values() if isinstance(t, Tensor) and t.ndim == 2}
    is_layer = re.search(r"\d|relu|act|norm|bn|features|classifier", module_name, re.I)
    return not is_layer and value.numel() == min(output_counts, default=0)


def read_state_dict(state: Mapping[str, Any], file: Path) -> list[ParsedLayer]:
    """Parse the layers of a VGG's state dict, in execution order."""
    modules = group_by_module(state, file)
    all_modules = dict.fromkeys(_strip_wrappers(name) for name in getattr(state, "_metadata", ()))
    parents = {name.rpartition(".")[0] for name in all_modules}
    loss_modules = {_strip_wrappers(str(key)).rpartition(".")[0] for key in state} - modules.keys()
    leaves = [name for name in all_modules if name not in parents | loss_modules]
    if not set(modules) <= set(leaves):  # the keys were renamed, or `_metadata` was lost
        leaves = []
    names = _sort_modules(list(modules), leaves)
    parsed = [_parse_layer(name, modules[name], file) for name in names]
    backbone = list(takewhile(lambda layer: layer.kind != "linear", parsed))
    head = parsed[len(backbone) :]
    if not backbone:
        raise UserError(f"{file} is not the state dict of a VGG: it starts with no convolution.")
    if re.search(r"(^|\.)[1-9]\d*$", backbone[0].name):
        raise UserError(f"{file} has an unknown layer before {backbone[0].name}.")

    layers = backbone[:1]
    for previous, layer in pairwise(backbone):
        gap = _infer_gap(previous.name, layer, leaves, file)
        layers += [*map(ParsedLayer, gap), layer]
    last_name = backbone[-1].name
    later_modules = leaves[leaves.index(last_name) + 1 :] if leaves else []
    # The last pool is a sibling of the last convolution, or anywhere in the backbone's container.
    levels = zip(*(layer.name.split(".")[:-1] for layer in backbone), strict=False)
    container = ".".join(x[0] for x in takewhile(lambda parts: len(set(parts)) == 1, levels))
    if not container or (head and head[0].name.startswith(f"{container}.")):
        container = last_name.rpartition(".")[0]
    siblings = [name for name in later_modules if name.startswith(f"{container}.") or not container]
    ends_unpooled = leaves and len(siblings) < 2 and not _STAGE_NAME.fullmatch(last_name)
    layers += map(ParsedLayer, ["relu"] if ends_unpooled else ["relu", "pool"])
    if not head and sum(layer.kind == "pool" for layer in layers) > 5:
        raise UserError(f"{file} is not a VGG backbone: it seems to have more than five pools.")
    pool = "adaptive" if not leaves and _is_torchvision_layout(parsed, head) else "flatten"
    if pools := [name for name in later_modules if re.search("avg|gap|global|adaptive", name)]:
        pool = "adaptive_max" if "max" in pools[0].rpartition(".")[2] else "adaptive"
    layers += [ParsedLayer(pool), *head[:1]]
    for previous, layer in pairwise(head):
        layers += [ParsedLayer("relu")] * _has_relu(previous, layer, names, leaves, file) + [layer]
    return layers


def _is_torchvision_layout(layers: list[ParsedLayer], head: list[ParsedLayer]) -> bool:
    """Detect torchvision's names and 7x7 head input, which imply its `avgpool`."""
    widths = [len(layer.tensors["weight"]) for layer in layers if layer.kind == "conv"]
    if not widths or not head or "features." not in layers[0].name:
        return False
    # This excludes timm, whose head is a convolution with no pool before it.
    return head[0].tensors["weight"].shape[1:] == (7 * 7 * widths[-1],)


def _strip_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in ("module", "_orig_mod"))


def _sort_modules(names: list[str], leaves: list[str]) -> list[str]:
    """Sort modules by definition order, or else by their indices: safetensors sorts its keys."""
    stems = list(dict.fromkeys(re.sub(r"[\d.]", "", name) for name in names))

    def get_sort_key(name: str) -> tuple[Any, ...]:
        if staged := _STAGE_NAME.fullmatch(name):
            return 0, staged.groups(), "bn" in name
        if leaves:
            return 1, leaves.index(name)
        in_head = bool(re.search(r"classifier|fc|head|linear", name))
        numbers = [int(number) for number in re.findall(r"\d+", name)]
        return 1, in_head, stems.index(re.sub(r"[\d.]", "", name)), numbers

    return sorted(names, key=get_sort_key)


def _parse_layer(name: str, tensors: Tensors, file: Path) -> ParsedLayer:
    dimensions = tensors["weight"].ndim if "weight" in tensors else 0
    if {"running_mean", "running_var"} <= set(tensors):
        return ParsedLayer("norm", name, tensors)
    if dimensions == 2 or (dimensions == 4 and re.search(r"classifier|fc\d", name)):
        return ParsedLayer("linear", name, tensors)
    if dimensions == 4:
        return ParsedLayer("conv", name, tensors)
    raise UserError(f"{file} is not a VGG: {name} is not a conv, batch norm or linear layer.")


def _find_between(first: str, second: str, leaves: list[str], file: Path) -> list[str] | None:
    """Return the modules between `first` and `second`, without dropout, or None if unknown."""
    if leaves:
        modules = leaves[leaves.index(first) + 1 : leaves.index(second)]
        names = [name.rpartition(".")[2].lower() for name in modules]
        for name in names:
            if not re.match(r"\d+$|relu|act|(max_?)?pool|drop", name):
                raise UserError(f"{file} is not a VGG: after {first}, it has the module {name}.")
        return [name for name in names if not name.startswith("drop")]
    start, end = first.split("."), second.split(".")
    depth = next((i for i, (a, b) in enumerate(zip(start, end, strict=False)) if a != b), 0)
    if not all(part.isdigit() for part in (start[depth], *end[depth:])):
        return None
    count = sum(map(int, end[depth:])) - int(start[depth]) - 1
    # A nested Sequential may end with modules that the indices do not reveal.
    return None if len(start) > depth + 1 and not count else ["0"] * min(count, 9)


def _infer_gap(previous: str, layer: ParsedLayer, leaves: list[str], file: Path) -> list[str]:
    """Return the kinds of the backbone's parameterless layers between `previous` and `layer`."""
    if (start := _STAGE_NAME.fullmatch(previous)) and (end := _STAGE_NAME.fullmatch(layer.name)):
        return [] if layer.kind == "norm" else ["relu", "pool"][: 1 + (start[1] != end[1])]
    names = _find_between(previous, layer.name, leaves, file)
    if names is None or len(names) > 2 or (len(names) == 1 and "pool" in names[0]):
        raise UserError(
            f"{file} does not show what runs between {previous} and {layer.name}. A VGG has a ReLU "
            "there, and perhaps a max-pool, in one Sequential with its convolutions."
        )
    return ["relu", "pool"][: len(names)]


def _has_relu(
    previous: ParsedLayer, layer: ParsedLayer, modules: list[str], leaves: list[str], file: Path
) -> bool:
    """Return whether a ReLU runs between two layers of the head."""
    names = _find_between(previous.name, layer.name, leaves, file)
    parent, _, suffix = previous.name.rpartition(".")
    if layer.kind == "norm":
        if not names:
            return False
    elif names:
        # One module after the ImageNet output layer is as likely to be dropout as a ReLU.
        is_fc8 = previous.name.endswith("classifier.6") and len(previous.tensors["weight"]) == 1000
        if not (is_fc8 and len(names) == 1 and names[0].isdigit()):
            return True
    elif suffix.isdigit():
        # A ModuleList has no gaps in its indices, because `forward` calls its ReLUs.
        if names == [] and sum(x.startswith(f"{parent}.") for x in modules) <= int(suffix):
            return False
    elif parent == layer.name.rpartition(".")[0]:
        is_attribute = not leaves or modules[0].startswith(parent) or suffix in ("fc6", "fc7")
        if is_attribute:  # such as fc1 and fc2, between which `forward` calls the ReLU
            return True
    raise UserError(
        f"{file} does not show whether a ReLU runs between {previous.name} and {layer.name}. Save "
        "the head as a Sequential of Linear, ReLU and Dropout, repeated, and a last Linear."
    )
