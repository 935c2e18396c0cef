"""Capturing, checking and replaying the training steps of one fit."""

import contextlib
import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from vgg_lab.backends.cuda_graph import CaptureError, GraphPool
from vgg_lab.data.batch import Batch
from vgg_lab.training.cuda_graphs.eligibility import (
    find_capture_obstacle,
    find_update_obstacle,
    has_user_code,
)
from vgg_lab.training.cuda_graphs.python_state import find_changed_name, read_python_state
from vgg_lab.training.cuda_graphs.step import StepOutputs, run_passes, run_update
from vgg_lab.training.cuda_graphs.verification import compare_with_eager_step
from vgg_lab.utils.errors import UserError

log = logging.getLogger(__name__)

MAX_SIGNATURE_COUNT = 8  # batches of further shapes run eagerly
MAX_CONSECUTIVE_CHANGES = 2
# A graph keeps its activations, and the eager step that checks it needs as many again.
MAX_MEMORY_FRACTION = 0.35


@dataclass
class _StepGraph:
    """The graph for batches of one signature, with its static inputs and outputs.

    The first such batch takes Lightning's eager step, which creates the optimizer's state and
    tunes cuDNN. The second runs eagerly on the capture stream, the third is captured, and the
    fourth checks the graph.
    """

    batch: Batch
    is_warmed_up: bool = False
    graph: Any = None
    outputs: StepOutputs | None = None
    checked_epoch: int | None = None


class StepGraphRunner:
    """Replaces eager training steps with replays, for as long as both are known to agree.

    Args:
        module: A `Classifier` whose fit has started.
        is_required: Whether a step that cannot be replayed is an error.
        ignored_names: The attributes of `module` that `compute_loss` does not read.
    """

    def __init__(self, module: Any, is_required: bool, ignored_names: Collection[str]) -> None:
        self._module, self._trainer = module, module.trainer
        self._is_required, self._ignored_names = is_required, ignored_names
        self._has_user_code = has_user_code(module)
        self._python_state: dict[str, Any] | None = None
        self._change_count = 0
        self._graphs: dict[tuple[Any, ...], _StepGraph] = {}
        self._pool: GraphPool | None = None
        self.is_enabled = True
        obstacle = find_update_obstacle(module, module.device_learning_rates is not None)
        self.includes_update = obstacle is None
        self._description = "the training step"
        if obstacle:
            self._description = f"the forward and backward passes only, because {obstacle}"
        if obstacle := find_capture_obstacle(module):
            self._disable(obstacle)

    def run_step(self, batch: Batch) -> StepOutputs | None:
        """Take a step, or return None if the caller must take it eagerly."""
        try:
            if not self.is_enabled or (entry := self._find_graph(batch)) is None:
                return None
            for name, tensor in _get_tensors(batch).items():
                getattr(entry.batch, name).copy_(tensor)
            if not entry.is_warmed_up:
                return self._warm_up(entry)
            if entry.graph is None:
                self._capture(entry)
            elif self._is_check_due(entry):
                return self._check(entry)
        except CaptureError as error:
            self._disable(str(error))
            return None
        return self._replay(entry)

    def _find_graph(self, batch: Batch) -> _StepGraph | None:
        """Return the entry for the batch's signature, unless this is the first such batch."""
        if self._has_user_code and self._has_python_state_changed():
            self._graphs, self._pool = {}, None
        tensors = _get_tensors(batch)
        layouts = [(name, item.shape, item.stride(), item.dtype) for name, item in tensors.items()]
        signature = (batch.after, batch.loss_weight, *layouts)
        entry = self._graphs.get(signature)
        if entry is None and len(self._graphs) < MAX_SIGNATURE_COUNT:
            static_tensors: dict[str, Any] = {
                name: tensor.clone() for name, tensor in tensors.items()
            }
            self._graphs[signature] = _StepGraph(replace(batch, **static_tensors))
        return entry

    def _has_python_state_changed(self) -> bool:
        """Compare the state with that before the previous step."""
        state = read_python_state(self._module, self._trainer.optimizers[0], self._ignored_names)
        name = find_changed_name(self._python_state or state, state)
        self._python_state = state
        self._change_count = self._change_count + 1 if name else 0
        if self._change_count > MAX_CONSECUTIVE_CHANGES:
            raise CaptureError(f"{name} changes at every step, and a graph would hold one value")
        return name is not None

    def _warm_up(self, entry: _StepGraph) -> StepOutputs:
        device, entry.is_warmed_up = self._module.device, True
        self._pool = self._pool or GraphPool(device)
        # The first step's peak includes the workspaces that cuDNN's tuning tried.
        torch.get_device_module(device).reset_peak_memory_stats(device)
        with self._pool.use_stream():
            return self._run(entry.batch)

    def _capture(self, entry: _StepGraph) -> None:
        assert self._pool is not None
        if obstacle := find_capture_obstacle(self._module):  # A callback may have added a hook.
            raise CaptureError(obstacle)
        device = self._module.device
        cuda = torch.get_device_module(device)
        available = cuda.mem_get_info(device)[0] + cuda.memory_reserved(device)
        if (peak := cuda.max_memory_allocated(device)) > MAX_MEMORY_FRACTION * available:
            raise CaptureError(f"a step needs {peak / 1e9:.1f} of {available / 1e9:.1f} GB")
        with _hide_trainer(self._module):
            entry.graph, entry.outputs = self._pool.capture(lambda: self._run(entry.batch))

    def _is_check_due(self, entry: _StepGraph) -> bool:
        """Return a graph is checked on its second batch, and users' code again in each epoch."""
        return entry.checked_epoch is None or (
            self._has_user_code and entry.checked_epoch != self._trainer.current_epoch
        )

    def _check(self, entry: _StepGraph) -> StepOutputs:
        module, optimizer = self._module, self._trainer.optimizers[0]
        state = {"buffers": [*module.buffers()], "metrics": module.get_step_state()}
        if self.includes_update:
            state["weights"] = [item for item in module.parameters() if item.requires_grad]
            values = [value for item in optimizer.state.values() for value in item.values()]
            state["optimizer state"] = [
                value for value in values if isinstance(value, Tensor) and not value.is_cpu
            ]
        outputs, mismatch = compare_with_eager_step(
            lambda: self._replay(entry), lambda: self._run(entry.batch), state, module.device
        )
        entry.checked_epoch = self._trainer.current_epoch
        if mismatch:
            self._disable(mismatch)
        elif self._description:
            log.info("A CUDA graph replays %s.", self._description)
            self._description = ""
        return outputs

    def _replay(self, entry: _StepGraph) -> StepOutputs:
        assert entry.outputs is not None
        entry.graph.replay()
        return entry.outputs

    def _run(self, batch: Batch) -> StepOutputs:
        run = run_update if self.includes_update else run_passes
        # Lightning's autocast spans all of `training_step`, but only the forward pass needs it.
        with torch.autocast(batch.images.device.type, enabled=False):
            return run(self._module, self._trainer, replace(batch))

    def _disable(self, reason: str) -> None:
        if self._is_required:
            raise UserError(f"cuda_graphs=true, but {reason}. Set cuda_graphs=auto or false.")
        log.info("Training continues without CUDA graphs, because %s.", reason)
        self.is_enabled, self._graphs, self._pool = False, {}, None


def _get_tensors(batch: Batch) -> dict[str, Tensor]:
    return {name: value for name, value in vars(batch).items() if isinstance(value, Tensor)}


class _HiddenTrainer:
    def __getattr__(self, name: str) -> NoReturn:
        raise CaptureError(f"the step uses trainer.{name}, which a replay would not")


@contextlib.contextmanager
def _hide_trainer(module: Any) -> Iterator[None]:
    """Fail the capture of a step that logs, or that depends on `global_step` or `current_epoch`."""
    trainer, module.trainer = module.trainer, _HiddenTrainer()
    try:
        yield
    finally:
        module.trainer = trainer
