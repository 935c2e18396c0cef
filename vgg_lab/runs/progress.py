"""A progress bar on a terminal or in a notebook, and periodic log lines elsewhere."""

import contextlib
import logging
import os
import sys
import time

from tqdm import tqdm

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 20
SHOW_BARS_VARIABLE = "VGG_LAB_BARS"  # set by `vgg_lab.run`, whose pipe may lead to a notebook
_BAR_FORMAT = "{desc} {percentage:3.0f}% |{bar}| {rate_noinv_fmt}, {remaining} left{postfix}"


class Progress(contextlib.AbstractContextManager["Progress"]):
    """Shows the throughput and the remaining time."""

    def __init__(
        self, title: str, total: int, unit: str = "images", initial: int = 0, enabled: bool = True
    ) -> None:
        self.title, self.total, self.unit, self.enabled = title, total, unit, enabled
        self._completed = self._initial = initial
        self._start_time = self._log_time = time.monotonic()
        self._bar = tqdm(
            desc=title,
            total=total,
            initial=initial,
            unit=f" {unit}",
            bar_format=_BAR_FORMAT,
            ncols=100,
            dynamic_ncols=sys.stderr.isatty(),
            smoothing=0.05,
            leave=False,
            disable=not (enabled and (sys.stderr.isatty() or os.environ.get(SHOW_BARS_VARIABLE))),
        )

    def advance(self, count: int, postfix: str = "") -> None:
        count = min(count, self.total - self._completed)
        self._completed += count
        if not self._bar.disable:
            self._bar.set_description_str(self.title, refresh=False)
            self._bar.set_postfix_str(postfix, refresh=False)
            self._bar.update(count)
        elif self.enabled and (now := time.monotonic()) - self._log_time >= LOG_INTERVAL_SECONDS:
            self._log_time = now
            rate = max(self._completed - self._initial, 1) / (now - self._start_time)
            eta = tqdm.format_interval((self.total - self._completed) / rate)
            status = f"{self._completed / self.total:.0%}, {rate:,.1f} {self.unit}/s, {eta} left"
            log.info("%s: %s%s", self.title, status, f", {postfix}" if postfix else "")

    def close(self) -> None:
        self._bar.close()

    def __exit__(self, *exception: object) -> None:
        self.close()
