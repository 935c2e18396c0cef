"""Capturing a function as a CUDA graph, so that a failed capture leaves the process usable."""

import contextlib
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

_capturing = False


class CaptureError(Exception):
    """A function cannot be replayed as a graph. The message says why."""


def supports_graphs(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "CUDAGraph")


def is_capturing() -> bool:
    """Return whether `GraphPool.capture` is running, without requiring a CUDA driver."""
    return _capturing


class GraphPool:
    """Graphs that share one stream and their memory, so they must be replayed sequentially."""

    def __init__(self, device: torch.device) -> None:
        self._cuda = torch.get_device_module(device)
        self._device = device
        self._stream = self._cuda.Stream()
        self._handle = self._cuda.graph_pool_handle()

    @contextlib.contextmanager
    def use_stream(self) -> Iterator[None]:
        """Run the block on the capture stream, synchronized with the current stream."""
        current_stream = self._cuda.current_stream()
        self._stream.wait_stream(current_stream)
        try:
            with self._cuda.stream(self._stream):
                yield
        finally:
            current_stream.wait_stream(self._stream)

    def capture[T](self, function: Callable[[], T]) -> tuple[Any, T]:
        """Record the kernels of `function` without running them.

        Returns:
            The graph, and the result of `function`, whose tensors each replay overwrites.

        Raises:
            CaptureError: If `function` fails, synchronizes with the device or draws random
                numbers on the host. The host's RNG state is then restored.
        """
        random_state = _get_host_random_state()
        graph = self._cuda.CUDAGraph()
        self._cuda.empty_cache()  # A capture cannot reuse or release the eager steps' memory.
        try:
            with self.use_stream(), self._record(graph, self._handle):
                result = function()
            if pickle.dumps(_get_host_random_state()) != pickle.dumps(random_state):
                raise CaptureError("the step draws random numbers on the host")
        except Exception as error:
            _set_host_random_state(random_state)
            # CUDA's generator stays in capture mode until a capture ends without an error.
            with self.use_stream(), self._record(self._cuda.CUDAGraph(), None):
                torch.zeros(1, device=self._device)
            if isinstance(error, CaptureError):
                raise
            summary = str(error.__context__ or error).strip().partition("\n")[0]
            raise CaptureError(f"capturing the step failed: {summary}") from error
        return graph, result

    @contextlib.contextmanager
    def _record(self, graph: Any, handle: Any) -> Iterator[None]:
        global _capturing
        debug_mode = self._cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # "debug mode is a prototype"
            # "thread_local" lets a DataLoader's pin-memory thread call CUDA meanwhile.
            graph.capture_begin(pool=handle, capture_error_mode="thread_local")
            try:
                _capturing = True
                # A synchronization then raises before CUDA sees it and invalidates the capture.
                self._cuda.set_sync_debug_mode("error")
                yield
            finally:
                _capturing = False
                self._cuda.set_sync_debug_mode(debug_mode)
                graph.capture_end()


def _get_host_random_state() -> tuple[Any, Any, np.ndarray]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()


def _set_host_random_state(state: tuple[Any, Any, np.ndarray]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(torch.from_numpy(state[2]))
