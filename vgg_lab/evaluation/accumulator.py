"""The metric that gathers one row for each image over batches and ranks."""

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat


class PredictionAccumulator(Metric):
    """Counts each image once on any number of ranks, where averaged batch metrics would not."""

    full_state_update = False
    rows: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("rows", default=[], dist_reduce_fx="cat")

    def update(self, columns: list[Tensor], indices: Tensor, is_padding: bool = False) -> None:
        """Add the matrices of `Task.build_columns`, for the images with these indices."""
        keys = torch.full_like(indices, -1) if is_padding else indices
        # float32 holds integers exactly only up to 16 million, and MPS has no float64.
        dtype = torch.float32 if indices.is_mps else torch.float64
        self.rows.append(torch.cat([part.to(dtype) for part in (keys[:, None], *columns)], dim=1))

    def compute(self) -> Tensor:
        rows = dim_zero_cat(self.rows).cpu()
        rows = rows[rows[:, 0] >= 0]
        return rows[rows[:, 0].argsort(stable=True)]

    def pop_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and the rows of all ranks, and reset."""
        rows = self.compute().double().numpy()
        self.reset()
        return rows[:, 0].astype(np.int64), rows[:, 1:]
