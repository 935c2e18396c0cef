"""The report command. It takes directories, not a config, and imports neither Hydra nor torch."""

import argparse
import gc
import itertools
import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from vgg_lab.launch import console
from vgg_lab.runs.comparison import Comparison
from vgg_lab.runs.directory import publish_output_directory
from vgg_lab.runs.tables import format_latex_table, format_markdown_table, format_table, write_csv
from vgg_lab.utils.errors import UserError
from vgg_lab.utils.files import write_text
from vgg_lab.visualization.canvas import can_write_figure

log = logging.getLogger(__name__)

MAX_PLOTTED_GROUPS = 10
FIGURE_FORMATS = ("png", "pdf", "svg")
_LATEX_NOTE = "% Written by vgg-lab's report. It needs \\usepackage{booktabs}.\n"
# Patterns of generated reports. A file that a user has edited must not be overwritten.
_REPORT_PATTERNS = {
    ".md": re.compile(r"(\| .* \|\n|\|[-|]+\|\n|\n)*\d+ [a-z ]+(, \d+ [a-z ]+)*\n"),
    ".tex": re.compile(
        re.escape(_LATEX_NOTE) + r"\\begin.*\n(\\\w+rule\n|.* \\\\\n)*\\end\{tabular\}\n"
    ),
    ".csv": re.compile(r"(.*,)?runs,(.*,)?status,folders\n(?s:.*)"),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m vgg_lab.report",
        description="Compare runs: the config keys that differ, seeds and folds as mean ± standard "
        "deviation, ranked by validation. Writes report.md, report.tex, report.csv and the curves.",
        epilog="example: python -m vgg_lab.report outputs/my_sweep outputs/another_run",
    )
    parser.add_argument("directories", nargs="+", type=Path, metavar="SWEEP_OR_RUN")
    parser.add_argument("--out", type=Path, help="default: the only input, or outputs/report")
    parser.add_argument("--metrics", nargs="+", help="the tables' columns")
    parser.add_argument("--figures", choices=FIGURE_FORMATS, default="png", help="file format")
    args = parser.parse_args()
    roots = [directory.expanduser() for directory in args.directories]
    output_directory = args.out or (roots[0] if len(roots) == 1 else Path("outputs/report"))
    console.log_to_console()
    gc.disable()  # Everything that is read stays alive, and the collector would scan it repeatedly.
    try:
        comparison = Comparison(roots)
        if not comparison.status_counts:
            raise UserError(f"There are no runs in {', '.join(map(str, roots))}")
        available = {key[-1] for key in comparison.find_metric_keys()} if args.metrics else set()
        if missing := set(args.metrics or ()) - available:
            raise UserError(f"--metrics: these runs have no {', '.join(sorted(missing))}.")
        write_report(comparison, output_directory, args.metrics, args.figures)
        publish_output_directory(output_directory)
    except (UserError, OSError) as error:
        log.error("Error: %s", error)
        sys.exit(1)


def write_report(
    comparison: Comparison,
    directory: Path,
    metrics: Sequence[str] | None = None,
    figure_format: str = "png",
) -> None:
    """Print the tables, and write them and the best groups' curves into `directory`."""
    all_tables = comparison.build_rows(metrics), comparison.build_unfinished_rows()
    tables, summary = [rows for rows in all_tables if len(rows) > 1], comparison.format_statuses()
    log.info("\n%s\n\n%s", "\n\n".join(map(format_table, tables)), summary)
    directory.mkdir(parents=True, exist_ok=True)
    files = [_find_writable_path(directory / f"report{suffix}") for suffix in _REPORT_PATTERNS]
    markdown_file, latex_file, csv_file = files
    write_text(markdown_file, "\n".join([*map(format_markdown_table, tables), summary, ""]))
    write_text(latex_file, _LATEX_NOTE + format_latex_table(_build_latex_rows(comparison, metrics)))
    write_csv(csv_file, comparison.build_csv_rows())
    curves = {
        f"{rank}. {group.label}": [run.directory.read_curves() for run in group.runs]
        for rank, group in enumerate(comparison.groups[:MAX_PLOTTED_GROUPS], start=1)
    }
    if any(map(any, curves.values())):
        # Importing matplotlib takes longer than the rest of this command.
        from vgg_lab.visualization.curves import plot_accuracy_by_cost, plot_learning_curves
        from vgg_lab.visualization.figures import save_figure

        path = directory / f"report.{figure_format}"
        files.append(save_figure(plot_learning_curves(curves), _find_writable_path(path)))
        if costs := comparison.collect_cost_curves(comparison.task_metric):
            path = path.with_stem("report_cost")
            files.append(
                save_figure(
                    plot_accuracy_by_cost(costs, comparison.task_metric), _find_writable_path(path)
                )
            )
    log.info("Wrote %s in %s", ", ".join(file.name for file in files), directory)


def _build_latex_rows(comparison: Comparison, metrics: Sequence[str] | None) -> list[list[str]]:
    """Return a table that fits a page: one metric by default, and no times or directories."""
    header, *body = comparison.build_rows(metrics or [comparison.headline_metric])
    indices = [index for index, name in enumerate(header[:-1]) if name != "train_seconds"]
    header = [name.replace("multiply_adds", "multiply-adds") for name in header]
    header = [name.replace(" top", " top-") for name in header]
    return [[row[index] for index in indices] for row in (header, *body)]


def _find_writable_path(file: Path) -> Path:
    """Return the first of `file`, report-2, ... that is missing or holds a generated report."""

    def is_writable(path: Path) -> bool:
        if path.suffix not in _REPORT_PATTERNS or not path.is_file():
            return can_write_figure(path)
        return bool(_REPORT_PATTERNS[path.suffix].fullmatch(path.read_text("utf-8", "replace")))

    numbered = (file.with_stem(f"{file.stem}-{number}") for number in itertools.count(2))
    return next(filter(is_writable, itertools.chain([file], numbered)))
