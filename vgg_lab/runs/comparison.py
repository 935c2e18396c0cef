"""Comparing runs: grouping by config, averaging over seeds and folds, ranking by validation."""

import itertools
import json
import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vgg_lab.runs.directory import RunDirectory, find_runs, flatten_dict
from vgg_lab.runs.metrics import (
    METRIC_FORMATS,
    compute_monitored_score,
    find_headline_metric,
    list_custom_metrics,
    parse_objective,
)
from vgg_lab.runs.sweep_directory import STATE_DIRECTORY, SweepDirectory
from vgg_lab.utils.errors import UserError, format_names

# The default columns of the text and Markdown tables. report.csv has all metrics.
DEFAULT_METRICS = (
    "top1",
    "top5",
    "map",
    "mae",
    "rmse",
    "r2",
    "loss",
    "localization_error",
    "mean_iou",
)
# The train command resolves these keys from the data, and stores their values in result.json.
RESOLVED_KEYS = ("objective", "balance_classes", "label_smoothing")
SAMPLE_KEYS = ("seed", "data.fold")  # Runs that differ only in these are averaged.
SPLITS = ("val", "test", "train", "all")
# These keys do not change what a run learns.
INCIDENTAL_KEYS = (
    *("data.num_workers", "checkpoint.minutes", "health.patience", "imports"),
    *("trainer.log_every_n_steps", "cuda_graphs", "choices.callbacks"),
    *(f"callbacks.{name}._target_" for name in ("health_check", "run_progress", "image_logger")),
)
# Runs with equal configs that differ in one of these result.json fields are different experiments.
_RESULT_FIELDS = ("data_fingerprint", "parameters", "precision", *(f"{s}.count" for s in SPLITS))
# The same, for fields that older releases lack. They get a column only if no other field does.
_INPUT_FIELDS = (
    *("inputs.data", "inputs.modules", "inputs.weights", "inputs.teacher", "inputs.history"),
    "preprocessing.resize_mode",
)
# Values for missing fields. Any other missing field is unknown, and does not split a group.
_DEFAULTS = {"inputs.modules": None, "inputs.history": None, "preprocessing.resize_mode": "crop"}
_FORMAT_SPECS = METRIC_FORMATS | {"train_seconds": ".1f"}
_LONG_FLOAT = re.compile(r"-?\d+\.\d{7,}(e-\d+)?")  # as a sweeper samples them


@dataclass
class RunRecord:
    """A run's flattened config and its result."""

    directory: RunDirectory
    config: dict[str, Any]
    result: dict[str, Any]

    @classmethod
    def read(cls, directory: RunDirectory) -> "RunRecord":
        try:
            run = cls(directory, directory.read_flat_config(), directory.read_result())
        except UserError as error:
            return cls(directory, {}, {"status": "damaged", "error": str(error)})
        if run.status == "running" and not directory.is_locked():
            run.result["status"] = "killed"
        run.config |= {key: run.result[key] for key in RESOLVED_KEYS if key in run.result}
        if run.result.get("val"):
            objective = run.config.get("objective")
            run.result["val"] = directory.read_last_val_metrics(run.result, objective)
        if "split" in run.result:  # evaluate stores the scores of any split under "test"
            run.result[run.result["split"]] = run.result.pop("test", None)
        if "localization.per_class" in run.config and "imports" not in run.config:
            run.config.pop("objective", None)  # release 0.1.0 stored top1 for localization
        return run

    @property
    def status(self) -> str:
        return str(self.result.get("status"))

    def format_values(self, keys: Sequence[str]) -> tuple[str, ...]:
        return tuple(_format_value(self.config.get(key)) for key in keys)


@dataclass
class RunGroup:
    """Finished runs that differ only in their seed or their fold."""

    config: dict[str, str]  # only the keys that differ between groups
    runs: list[RunRecord]
    display_config: dict[str, str] = field(default_factory=dict)  # with rounded floats

    @property
    def label(self) -> str:
        pairs = [f"{key}={value}" for key, value in self.display_config.items() if value]
        return " ".join(pairs) or self.runs[0].directory.path.name

    def summarize_metric(self, *keys: str) -> tuple[float, float | None] | None:
        """Return the mean and the sample standard deviation of an entry of result.json."""
        values: list[Any] = [run.result for run in self.runs]
        for key in keys:
            values = [(value or {}).get(key) for value in values]
        calibrated = {bool(run.result.get("temperature")) for run in self.runs}
        if None in values or (keys[-1] == "loss" and len(calibrated) > 1):  # 0.1.0 had none
            return None
        mean, count = statistics.fmean(values), len(values)  # statistics.stdev is far slower
        return mean, math.dist(values, [mean] * count) / (count - 1) ** 0.5 if count > 1 else None

    def compute_sort_key(self, objective: str | None) -> tuple[bool, list[float]]:
        """Rank by validation only, never by test metrics. Greater is better."""
        val = self.runs[0].result.get("val") or {}
        names = [*METRIC_FORMATS, *list_custom_metrics(val)]
        means = {name: stats[0] for name in names if (stats := self.summarize_metric("val", name))}
        return "localization_error" in means, compute_monitored_score(means, objective)


class Comparison:
    """The runs in or under `roots`: the finished ones in ranked groups, and the unfinished ones."""

    def __init__(self, roots: Sequence[Path]) -> None:
        directories = {run.path.resolve(): run for root in roots for run in find_runs(root)}
        runs = [RunRecord.read(directory) for directory in directories.values()]
        sweeps = {path.parent.resolve() for root in roots for path in root.rglob(STATE_DIRECTORY)}
        planned = {p for sweep in sweeps for p in SweepDirectory(sweep).list_job_directories()}
        for path in sorted(planned - directories.keys()):
            runs.append(RunRecord(RunDirectory(path), {}, {"status": "not started"}))
        self.unfinished = [run for run in runs if run.status != "finished"]
        finished = [run for run in runs if run.status == "finished"]
        scored = [run for run in finished if any(split in run.result for split in SPLITS)]
        self.keys = _find_differing_keys(scored)
        self.keys += _add_differing_fields(scored, self.keys)
        self.headings = [key.removeprefix("choices.") for key in self.keys]
        groups: dict[tuple[object, ...], RunGroup] = {}
        repeats: Counter[tuple[object, ...]] = Counter()
        for run in scored:
            values = run.format_values(self.keys)
            # A repeated seed is not an independent sample, so it gets a separate row.
            repeats[sample_id := (*values, *map(run.config.get, SAMPLE_KEYS))] += 1
            config = dict(zip(self.headings, values, strict=True))
            groups.setdefault((*values, repeats[sample_id]), RunGroup(config, [])).runs.append(run)
        objectives = {run.config.get("objective") for run in scored} - {None}
        self.objective = objectives.pop() if len(objectives) == 1 else None
        results = [run.result.get(split) or {} for run in scored for split in SPLITS]
        self.custom_metrics = list(
            dict.fromkeys(n for r in results for n in list_custom_metrics(r))
        )
        default = find_headline_metric({name for result in results for name in result})
        self.task_metric, self.headline_metric = (
            default,
            parse_objective(self.objective or default)[0],
        )
        self.has_top5 = any(run.result.get("classes", 6) > 5 for run in scored)
        self.groups = list(groups.values())
        self.groups.sort(key=lambda group: group.compute_sort_key(self.objective), reverse=True)
        for heading in self.headings:
            column = _round_floats([group.config[heading] for group in self.groups])
            for group, value in zip(self.groups, column, strict=True):
                group.display_config[heading] = value
        self.status_counts = Counter(run.status for run in runs)

    def format_statuses(self) -> str:
        return ", ".join(f"{count} {status}" for status, count in self.status_counts.most_common())

    def collect_cost_curves(self, metric: str) -> dict[str, list[tuple[float, float]]]:
        """Return (multiply-adds, `metric`) of compressed models, by config apart from `speedup`."""
        curves: dict[str, list[tuple[float, float]]] = {}
        for group, split in itertools.product(self.groups, ("val", "test")):
            cost, score = (
                group.summarize_metric("multiply_adds"),
                group.summarize_metric(split, metric),
            )
            if cost and score and "compression" in group.runs[0].result:
                overrides = [f"{k}={v}" for k, v in group.config.items() if v and k != "speedup"]
                points = curves.setdefault(" ".join([split, *overrides]), [])
                points.append((cost[0], score[0]))
                original = group.runs[0].result["compression"]["original"]
                if (key := f"{split}_{metric}") in original:
                    points.append((original["multiply_adds"], original[key]))
        return {label: sorted(set(points)) for label, points in curves.items()}

    def find_metric_keys(self, names: Sequence[str] | None = None) -> list[tuple[str, ...]]:
        """Return the result.json keys that any group has, among `names` and the costs."""
        names = names or [*METRIC_FORMATS, *self.custom_metrics]
        keys: list[tuple[str, ...]] = list(itertools.product((*SPLITS, "published"), names))
        keys += [("parameters",), ("multiply_adds",), ("train_seconds",)]
        return [key for key in keys if any(group.summarize_metric(*key) for group in self.groups)]

    def build_rows(self, metrics: Sequence[str] | None = None) -> list[list[str]]:
        """Return the display table, of mean ± standard deviation. The directory is last."""
        defaults = [name for name in DEFAULT_METRICS if name != "top5" or self.has_top5]
        names = dict.fromkeys(metrics or [*defaults, self.headline_metric, *self.custom_metrics])
        keys = self.find_metric_keys(list(names))
        rows = [[*self.headings, "runs", *(" ".join(key) for key in keys), "folder"]]
        for group in self.groups:
            cells = [_format_metric(key[-1], group.summarize_metric(*key)) for key in keys]
            directory = format_names([run.directory.path.name for run in group.runs], limit=1)
            rows.append([*group.display_config.values(), str(len(group.runs)), *cells, directory])
        return rows

    def build_csv_rows(self) -> list[list[object]]:
        """Return the unrounded table, with means and standard deviations in separate columns."""
        keys = self.find_metric_keys()
        names = ["_".join(key) + suffix for key in keys for suffix in ("", "_std")]
        rows: list[list[object]] = [[*self.headings, "runs", *names, "status", "folders"]]
        for group in self.groups:
            metrics = [
                value for key in keys for value in group.summarize_metric(*key) or (None, None)
            ]
            paths = "; ".join(str(run.directory.path) for run in group.runs)
            rows.append([*group.config.values(), len(group.runs), *metrics, "finished", paths])
        for run in self.unfinished:
            values = run.format_values(self.keys)
            rows.append([*values, 1, *[None] * len(names), run.status, run.directory.path])
        return rows

    def build_unfinished_rows(self) -> list[list[str]]:
        rows = [["status", "folder", "cause"]]
        for run in self.unfinished:
            cause = str(run.result.get("error") or "").partition("\n")[0]
            rows.append([run.status, str(run.directory.path), cause[:120]])
        return rows


def _find_differing_keys(runs: list[RunRecord]) -> list[str]:
    columns = {
        key: [_format_value(run.config.get(key)) for run in runs]
        for key in dict.fromkeys(key for run in runs for key in run.config)
        if key not in (*INCIDENTAL_KEYS, *SAMPLE_KEYS, "resume")
    }
    differing = {key: values for key, values in columns.items() if len(set(values)) > 1}

    def is_implied(key: str) -> bool:
        """Return whether the choice of a group, such as `model=vgg19`, determines `key`."""
        choices = differing.get(f"choices.{key.partition('.')[0]}")
        if choices is None:
            return False
        return len(set(zip(choices, differing[key], strict=True))) == len(set(choices))

    keys = [key for key in differing if not is_implied(key)]
    return sorted(keys, key=lambda key: not key.startswith("choices."))


def _add_differing_fields(runs: list[RunRecord], keys: list[str]) -> list[str]:
    """Copy into the configs the result fields that differ between runs with equal configs."""
    results = [_DEFAULTS | flatten_dict(run.result) for run in runs]
    configs = [run.format_values(keys) for run in runs]
    added_keys: list[str] = []
    for name in (*_RESULT_FIELDS, *_INPUT_FIELDS):
        if name in _INPUT_FIELDS and added_keys:
            configs = [run.format_values(keys + added_keys) for run in runs]
        # Folds hold out different images, so counts are compared only within a fold.
        folds = [run.config.get("data.fold") if "count" in name else None for run in runs]
        rows = zip(configs, folds, results, strict=True)
        pairs = {((config, fold), result[name]) for config, fold, result in rows if name in result}
        if len(pairs) > len(dict(pairs)):
            added_keys.append(f"({name})")
            for run, result in zip(runs, results, strict=True):
                run.config[added_keys[-1]] = result.get(name)
    return added_keys


def _format_value(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_format_value, value))}]"
    if isinstance(value, bool | dict):
        return json.dumps(value)
    return "" if value is None else str(value)


def _round_floats(values: list[str]) -> list[str]:
    """Round long floats to the fewest digits, at least 3, that keep `values` distinct."""
    for digits in range(3, 17):
        rounded = [f"{float(v):.{digits}g}" if _LONG_FLOAT.fullmatch(v) else v for v in values]
        if len(set(rounded)) == len(set(values)):
            return rounded
    return values


def _format_metric(metric: str, summary: tuple[float, float | None] | None) -> str:
    if metric in ("parameters", "multiply_adds") and summary:
        power = min(3, (len(f"{summary[0]:.0f}") - 1) // 3)
        return f"{summary[0] / 1000**power:.4g} {' kMG'[power]}".strip()
    format_spec = _FORMAT_SPECS.get(metric, ".4g")
    return " ± ".join(format(value, format_spec) for value in summary or () if value is not None)
