"""The VGG model: a sequence of named layers, with its preprocessing and class names."""

import copy
from collections.abc import Sequence

from torch import Tensor, nn

from vgg_lab.models.base import ImageModel
from vgg_lab.models.layers import build_layer
from vgg_lab.models.plan import plan_layers
from vgg_lab.models.preprocessing import Preprocessing
from vgg_lab.models.signature import compute_signature
from vgg_lab.models.spec import Architecture, Layer
from vgg_lab.utils.errors import UserError, format_names, require_choice

_USE_BLOCKS = "Build the model with your layer in its list: build_model(layers, blocks={...})."


class VGG(ImageModel):
    """A sequence of named layers. Images larger than its own size are scored densely.

    `build_model` and `load_model` are the usual ways to get one.

    Args:
        architecture: The layer list and its options.
        preprocessing: The input size, and the mean and deviation to normalise by.
        class_names: The classes, in the order of the logits.
        extra_outputs: How many outputs the last layer has beside the logits.
    """

    def __init__(
        self,
        architecture: Architecture,
        preprocessing: Preprocessing,
        class_names: Sequence[str],
        extra_outputs: int = 0,
    ) -> None:
        super().__init__(preprocessing, class_names)
        self.architecture = architecture
        layers = plan_layers(architecture, preprocessing.size, len(class_names) + extra_outputs)
        self.plan = {layer.name: layer for layer in layers}
        self.backbone_end = next(layer for layer in reversed(layers) if layer.spatial_size)
        self.last_layer = layers[-1]
        self.layers = nn.ModuleDict({layer.name: self._make_layer(layer) for layer in layers})
        self._signatures = {name: compute_signature(self.layers[name]) for name in self.plan}

    def _make_layer(self, layer: Layer) -> nn.Module:
        return build_layer(layer, self.architecture)

    def forward(self, images: Tensor) -> Tensor:
        self.check_input(images)
        return self.apply_calibration(self.run_head(self.run(images, stop=self.backbone_end.name)))

    def get_last_layer_name(self) -> str:
        return f"layers.{self.last_layer.name}"

    def check_unchanged(self) -> None:
        """Reject layers that were swapped or edited, because a checkpoint stores the layer list."""
        if changed := [
            name
            for name in self.get_layer_names()
            if compute_signature(self.layers[name]) != self._signatures[name]
        ]:
            raise UserError(
                f"{format_names(changed)} in net.layers is not the layer that the layer list "
                f"describes, so a checkpoint would load as another model. {_USE_BLOCKS}"
            )

    def get_layer(self, name: str, key: str = "layer") -> Layer:
        """Return the geometry of a named layer; `key` is the config key to name in an error."""
        require_choice(key, name, self.plan)
        return self.plan[name]

    def get_layer_names(self, after: str | None = None, stop: str | None = None) -> list[str]:
        """Return the names of the layers that follow `after`, up to and including `stop`."""
        names = list(self.plan)
        if list(self.layers) != names:
            raise UserError(f"Layers cannot be added to net.layers, or removed. {_USE_BLOCKS}")
        first = names.index(after) + 1 if after else 0
        return names[first : names.index(stop) + 1 if stop else None]

    def truncate_after(self, names: Sequence[str]) -> "VGG":
        """A copy that ends at the deepest of these backbone layers, and serves only `taps`."""
        if not names or not all(self.get_layer(name).spatial_size for name in names):
            raise UserError(f"Name one or more layers from the start to {self.backbone_end.name}.")
        removed_names = self.get_layer_names(after=max(names, key=list(self.plan).index))
        backbone = copy.deepcopy(self, {id(self.layers[name]): None for name in removed_names})
        for name in removed_names:
            del backbone.layers[name], backbone.plan[name]
        return backbone

    def get_activation_layers(self) -> list[Layer]:
        """Return the backbone's activation layers."""
        return [
            layer
            for layer in self.plan.values()
            if layer.kind == "activation" and layer.spatial_size
        ]

    def run(self, inputs: Tensor, after: str | None = None, stop: str | None = None) -> Tensor:
        """Run a range of layers on images, or on the output of the layer `after`."""
        values = inputs if after else self.normalize(inputs)
        skip_inputs = {after: values}
        for name in self.get_layer_names(after, stop):
            values = self.run_layer(name, values, skip_inputs)
        return values

    def run_layer(self, name: str, values: Tensor, skip_inputs: dict[str | None, Tensor]) -> Tensor:
        """Run one layer. `skip_inputs` carries the maps that `concat` appends from call to call."""
        if (skip := self.plan[name].skip) is None:
            values = self.layers[name](values)
        elif skip in skip_inputs:
            values = self.layers[name](values, skip_inputs[skip])
        else:
            raise UserError(f"This model's head also reads {skip}, so start from there or earlier.")
        if name == self.backbone_end.skip:
            skip_inputs[name] = values
        return values

    def find_cache_layer(self, name: str) -> str:
        """The last layer up to this one whose output is all that the rest of the model needs."""
        skip = self.backbone_end.skip
        return (
            skip
            if skip and name in self.get_layer_names(skip, self.backbone_end.name)[:-1]
            else name
        )

    def taps(
        self, inputs: Tensor, names: Sequence[str], after: str | None = None, check: bool = True
    ) -> dict[str, Tensor]:
        """Return the outputs of the named layers, computing no deeper than the last of them.

        Args:
            inputs: Images, or the output of the layer `after`.
            names: The layers to return.
            after: The layer to start behind.
            check: Whether to reject images that are far outside [0, 1].
        """
        requested = {self.get_layer(name).name for name in names}
        outputs: dict[str, Tensor] = {}
        if not after and check:
            self.check_input(inputs)
        values = inputs if after else self.normalize(inputs)
        is_output, skip_inputs = False, {after: values}
        for name in self.get_layer_names(after):
            if len(outputs) == len(requested):
                break
            in_place = isinstance(self.layers[name], nn.ReLU) or self.plan[name].block
            values = self.run_layer(
                name, values.clone() if is_output and in_place else values, skip_inputs
            )
            if is_output := name in requested:
                outputs[name] = values
        return {name: outputs[name] for name in names}

    def run_head(self, feature_maps: Tensor) -> Tensor:
        """Return the last layer's output for backbone maps of any size, averaged over positions."""
        is_native_size = tuple(feature_maps.shape[2:]) == self.backbone_end.spatial_size
        if self.architecture.pool != "flatten" or is_native_size:
            return self.run(feature_maps, after=self.backbone_end.name)
        return self.run_dense_head(feature_maps).mean((2, 3))

    def run_dense_head(self, feature_maps: Tensor, stop: str | None = None) -> Tensor:
        """Slide the fully connected layers over backbone maps as convolutions: (N, units, h, w)."""
        if self.architecture.pool != "flatten":
            return self.run(feature_maps, self.backbone_end.name, stop)[:, :, None, None]
        height, width = self.backbone_end.spatial_size
        if feature_maps.shape[2] < height or feature_maps.shape[3] < width:
            shape = "x".join(map(str, self.preprocessing.shape))
            raise UserError(f"This model needs images of at least {shape} pixels.")
        # As a product with the unfolded windows: conv2d would repack fc6's 400 MB on each call.
        windows = feature_maps.unfold(2, height, 1).unfold(3, width, 1).permute(0, 2, 3, 1, 4, 5)
        return self.run(windows.flatten(3), "flatten", stop).permute(0, 3, 1, 2)


def require_vgg(model: object, purpose: str) -> VGG:
    """Return the model if it has named layers, and otherwise say that `purpose` needs them."""
    if not isinstance(model, VGG):
        raise UserError(
            f"{purpose} needs VGG's named layers, and this model was not built from a layer list."
        )
    return model
