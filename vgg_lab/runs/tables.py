"""Text, Markdown, LaTeX and CSV tables. Cells are escaped, so user text is never interpreted."""

import contextlib
import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?(%| [kMG])?( ± [\d.]+%?)?|")
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&]")
# tabulate's LaTeX formats do not escape `[`, `*` or `|`.
_LATEX_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[*"}  # `\\` would parse these as its arguments.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that a name cannot inject terminal sequences."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_table(rows: Sequence[Sequence[str]], table_format: str = "simple") -> str:
    """Align the columns under the first row, with numeric columns right-aligned."""
    import tabulate  # Imported here, so that --help does not wait for it.

    tabulate.MIN_PADDING = 0  # The default widens each header by two spaces.
    header, *body = rows = [list(map(escape_unprintable, row)) for row in rows]
    alignments = _choose_alignments(rows)
    return tabulate.tabulate(
        body,
        header,
        table_format,
        colalign=alignments,
        disable_numparse=True,
        preserve_whitespace=True,
    )


def format_markdown_table(rows: Sequence[Sequence[str]]) -> str:
    rows = [list(map(escape_unprintable, row)) for row in rows]
    escaped = [[_MARKDOWN_SYNTAX.sub(r"\\\g<0>", cell) for cell in row] for row in rows]
    return format_table(escaped, "github") + "\n"


def format_latex_table(rows: Sequence[Sequence[str]]) -> str:
    """Return a booktabs `tabular`, with numeric columns right-aligned."""
    column_spec = "".join(alignment[0] for alignment in _choose_alignments(rows))
    escaped = ([escape_unprintable(cell).translate(_LATEX_ESCAPES) for cell in row] for row in rows)
    header, *body = (" & ".join(row) + r" \\" for row in escaped)
    lines = [rf"\begin{{tabular}}{{{column_spec}}}", r"\toprule", header, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


@contextlib.contextmanager
def open_csv_writer(path: Path) -> Iterator[Callable[[Iterable[Iterable[object]]], None]]:
    """Yield a function that appends rows to a new CSV file and flushes it."""
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)

        def write_rows(rows: Iterable[Iterable[object]]) -> None:
            writer.writerows(map(_escape_formula, row) for row in rows)
            file.flush()

        yield write_rows


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with open_csv_writer(path) as write_rows:
        write_rows(rows)


def _choose_alignments(rows: Sequence[Sequence[str]]) -> list[str]:
    columns = zip(*rows, strict=True)
    return ["right" if all(map(_NUMBER.fullmatch, cells[1:])) else "left" for cells in columns]


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
