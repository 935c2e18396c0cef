"""TensorBoard events and curves.csv, continuous over all resumed segments of a run."""

import contextlib
import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from vgg_lab.runs.directory import RunDirectory, flatten_dict
from vgg_lab.utils.files import write_text


class RunLogger(TensorBoardLogger):
    """Writes a run's events and curves. It drops what was logged after `first_step`, on resume."""

    def __init__(
        self, run_directory: RunDirectory, first_step: int, get_steps_per_epoch: Callable[[], int]
    ) -> None:
        purge_step = first_step + 1 if run_directory.curves_file.exists() else None
        options: dict[str, Any] = {"purge_step": purge_step, "flush_secs": 10}
        super().__init__(run_directory.path, "", "", default_hp_metric=False, **options)
        self.run_directory, self.first_step = run_directory, first_step
        self._get_steps_per_epoch = get_steps_per_epoch

    @rank_zero_only
    def start_run(self, values: dict[str, Any]) -> None:
        """Trim the curves to the first step, and put the config in the HParams tab."""
        file = self.run_directory.curves_file
        rows = file.read_text().split("\n")[1:-1] if file.exists() else []
        retained = [row for row in rows if int(row.partition(",")[0]) <= self.first_step]
        write_text(file, "\n".join(["step,epoch,metric,value", *retained, ""]))
        # With no experiment summary in any run, TensorBoard takes its columns from all of them.
        summary = hparams_pb(
            values, trial_id="/".join(self.run_directory.path.resolve().parts[-2:])
        )
        self.experiment.file_writer.add_summary(summary)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics(metrics, step)
        step = step or 0
        with self.run_directory.curves_file.open("a") as file:
            for name, value in metrics.items():
                if name.startswith(("train/", "val/")):
                    epoch = step / self._get_steps_per_epoch()
                    file.write(f"{step},{epoch:.6g},{name},{float(value):.6g}\n")

    @rank_zero_only
    def log_image(self, name: str, image: Image.Image, step: int) -> None:
        # `add_image` would convert the pixels to floats and back, and compress them slowly.
        image.save(stream := io.BytesIO(), "PNG", compress_level=2)
        encoded = Summary.Image(
            height=image.height,
            width=image.width,
            colorspace=3,
            encoded_image_string=stream.getvalue(),
        )
        summary = Summary(value=[Summary.Value(tag=name, image=encoded)])
        self.experiment.file_writer.add_summary(summary, step)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Lightning would add an experiment summary with this run's keys alone."""

    def save(self) -> None:
        """Lightning would write hparams.yaml; config.yaml has the config."""

    @rank_zero_only
    def finalize(self, status: str) -> None:
        """Return the test metrics are still to come, so the file stays open until the run ends."""
        self.experiment.flush()


@contextlib.contextmanager
def open_loggers(loggers: Sequence[Logger], config: Mapping[str, Any]) -> Iterator[None]:
    """Give the config to each logger, and close them all once the final metrics are in."""
    flat = {key.removeprefix("choices."): value for key, value in flatten_dict(config).items()}
    values = {k: v if isinstance(v, int | float | str) else json.dumps(v) for k, v in flat.items()}
    for logger in loggers:
        (logger.start_run if isinstance(logger, RunLogger) else logger.log_hyperparams)(
            dict(values)
        )
    status = "failed"
    try:
        yield
        status = "success"
    finally:
        for logger in loggers:
            _close_logger(logger, status)


@rank_zero_only
def _close_logger(logger: Any, status: str) -> None:
    logger.finalize(status)
    if isinstance(logger, RunLogger):
        logger.experiment.close()
    elif isinstance(logger, WandbLogger):  # It waits for an exit hook, which forked jobs never run.
        logger.experiment.finish(exit_code=int(status != "success"))
