"""Time vgg-lab and each baseline in turn, and write the table in docs/speed.md.

A case whose data option is missing is skipped, and keeps its stored results.
"""

import argparse
import json
import os
import re
import statistics
from pathlib import Path

from benchmarks.cases import CASES as CPU_CASES
from benchmarks.cases import TABLES, THROUGHPUT
from benchmarks.gpu import GPU_CASES
from benchmarks.processes import PRECISION_VARIABLE, run_baseline

DIRECTORY = Path(__file__).parent
RESULTS, PAGE = DIRECTORY / "results.json", DIRECTORY.parent / "docs" / "speed.md"
CASES = CPU_CASES | {case: ["gpu"] for case in GPU_CASES}


def get_case_name(case):
    """Return the name that `--only` and results.json use for the function `case`."""
    return case.__name__.removeprefix("benchmark_")


def format_median_and_range(values, digits):
    median = f"{statistics.median(values):.{digits}f}"
    return (
        median
        if len(values) == 1
        else f"{median} ({min(values):.{digits}f} to {max(values):.{digits}f})"
    )


def format_cells(repeats):
    """Summarize the repeats of one measurement as a mapping from column name to cell."""
    first, notes = repeats[0], "; ".join(dict.fromkeys(row["note"] for row in repeats))
    if "seconds" in first:
        seconds = format_median_and_range([row["seconds"] for row in repeats], 2)
        return {"work": first["work"], "seconds": seconds, "repeats": len(repeats), "note": notes}
    ratios = [
        (row["ours"] / row["theirs"]) ** (1 if row["unit"] == THROUGHPUT else -1) for row in repeats
    ]
    return {
        "work": first["work"],
        "baseline": first["baseline"],
        **{
            key: f"{statistics.median(row[key] for row in repeats):,.1f} {first['unit']}"
            for key in ("ours", "theirs")
        },
        "times as fast": "at least " * any(row.get("stopped") for row in repeats)
        + format_median_and_range(ratios, 2),
        "repeats": len(repeats),
        "peak GB": " / ".join(
            f"{max(row['gigabytes'][index] for row in repeats):.1f}" for index in (0, 1)
        ),
        "note": notes,
    }


def format_tables(machine, results):
    """Yield the Markdown tables of one machine."""
    default_cases = [case for case in CASES if not any(case in cases for cases in TABLES.values())]
    for title, cases in ({"Against other programs": default_cases} | TABLES).items():
        repeats_by_case = (
            zip(*results.get(get_case_name(case), []), strict=True) for case in cases
        )
        if rows := [format_cells(repeats) for case in repeats_by_case for repeats in case]:
            lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
            table = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
            yield f"**{title}: {machine}**\n\n{table}"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--cifar", help="a data.root for CIFAR-10")
    parser.add_argument("--weights", help="torchvision's VGG16: a file, or vgg16 to download it")
    parser.add_argument("--photos", help="ImageNet images in directories named by WordNet ID")
    parser.add_argument("--finetune", help="images in train/CLASS/ and val/CLASS/")
    parser.add_argument("--content", help="the content image for stylize")
    parser.add_argument("--style", help="the style image for stylize")
    parser.add_argument("--size", type=int, default=512, help="the stylized image's size")
    parser.add_argument("--width", type=float, default=1.0, help="model.width in cifar_accuracy")
    parser.add_argument("--only", nargs="*", choices=[get_case_name(case) for case in CASES])
    parser.add_argument("--gpu", action="store_true", help="run the four GPU cases")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--precision", default="auto", help="trainer.precision, for baselines too")
    options = parser.parse_args()
    os.environ[PRECISION_VARIABLE] = options.precision
    # Importing torch in this process would add to every child's peak memory.
    machine_info = run_baseline("describe_machine")
    if options.gpu:
        if not machine_info["gpu"]:
            parser.error("--gpu needs a CUDA device")
        options.only = options.only or [get_case_name(case) for case in GPU_CASES]
    machine, options.gpu = machine_info["name"], machine_info["gpu"]
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for case, required_options in CASES.items():
        is_selected = options.only is None or get_case_name(case) in options.only
        if is_selected and all(getattr(options, option) for option in required_options):
            repeats = []
            for index in range(options.repeats):
                options.repeat = index
                repeats.append(list(case(options)))
            print(*format_tables(machine, {get_case_name(case): repeats}), flush=True)
            results.setdefault(machine, {})[get_case_name(case)] = repeats
            RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    text = "\n".join(table for name in results for table in format_tables(name, results[name]))
    generated_section = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.DOTALL)
    PAGE.write_text(generated_section.sub(lambda _: text, PAGE.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
