"""Logging setup, and short error messages without tracebacks."""

import logging
import re
import sys
import warnings
from collections.abc import Iterable
from logging.handlers import MemoryHandler
from pathlib import Path

from tqdm import tqdm

from vgg_lab.runs.tables import escape_unprintable
from vgg_lab.utils import errors

OUT_OF_MEMORY = (
    "Out of memory. In training, raise trainer.accumulate_grad_batches (same global batch), "
    "or lower data.batch_size, data.image_size, model.width or model.hidden. "
    "In other commands, lower scales or size."
)
_EXTRAS = {"joblib": "parallel", "submitit": "slurm", "optuna": "optuna"}
# These log only on request, with `+trainer.profiler` or `enable_model_summary`.
_REPORT_LOGGERS = ("lightning.pytorch.profilers", "lightning.pytorch.callbacks.model_summary")
_log = logging.getLogger("vgg_lab")
_backlog = MemoryHandler(capacity=0)  # Buffers records until the log file exists.


class _ConsoleHandler(logging.Handler):
    """Prints records above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        text = "\n".join(map(escape_unprintable, record.getMessage().split("\n")))
        tqdm.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding), stream)
        stream.flush()


class _ForwardingHandler(logging.Handler):
    """Sends a library's records to the console and to run.log."""

    def emit(self, record: logging.LogRecord) -> None:
        _log.log(record.levelno, "%s", record.getMessage())


def log_to_console(verbose: bool = True) -> None:
    """Reset the package logger. Unless `verbose`, it logs only errors."""
    for handler in _log.handlers:
        handler.close()
    _backlog.buffer.clear()
    _log.handlers = [_ConsoleHandler(), _backlog]
    _log.setLevel(logging.INFO if verbose else logging.ERROR)
    _log.propagate = False


def log_to_file(file: Path) -> None:
    """Also append to `file`, starting with the records logged so far."""
    handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    _backlog.setTarget(handler)
    _backlog.close()
    _log.removeHandler(_backlog)
    _log.addHandler(handler)


def suppress_library_warnings() -> None:
    """Suppress the warnings that do not apply to this package's use of Lightning."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in _REPORT_LOGGERS:
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [_ForwardingHandler()], False
    for message in (
        r".*smaller than the logging interval",  # the last step of each epoch is logged anyway
        r".*`isinstance\(treespec, LeafSpec\)` is deprecated",
        r".*GPU available but not used",
        r".*Total length of .* across ranks is zero",  # a recipe without validation
        r".*This DataLoader will create \d+ worker processes",
    ):
        warnings.filterwarnings("ignore", message)


def format_user_error(error: BaseException) -> str | None:
    """Return a short message for `error`, or None if it is a bug that needs its traceback."""
    if errors.is_out_of_memory(error):
        return OUT_OF_MEMORY
    is_misconfiguration = type(error).__name__ == "MisconfigurationException"
    is_expected = is_misconfiguration or isinstance(error, errors.UserError | OSError)
    return str(error) if is_expected else None


def format_config_error(error: Exception, keys: Iterable[str]) -> str:
    """Return Hydra's error message without its search paths and object types."""
    text = str(error)
    if match := re.search(r"Could not find '(\S+)/([^/']+)'", text):
        group, option = match.groups()
        options = [name for name in getattr(error, "options", None) or () if name != "base"]
        if extra := next((extra for plugin, extra in _EXTRAS.items() if plugin in option), None):
            return f"{group}={option} needs a Hydra plugin. {errors.format_install_hint(extra)}"
        hint, choices = errors.suggest_match(option, options), errors.format_names(options, 40)
        return (
            f"There is no {group}={option}.{hint} Choose from: {choices}\n"
            f"For a custom DIRECTORY/{group}/{option}.yaml, add --config-dir DIRECTORY."
        )
    if match := re.search(r"Could not override '([^']+)'", text):
        hint = errors.suggest_match(match[1], keys)
        return (
            f"There is no key {match[1]}.{hint} --help lists the keys. "
            "Other arguments of Lightning's Trainer or of an optimizer need a leading +."
        )
    if "Ambiguous value" in text:
        return f"{text.splitlines()[0]}\nTo sweep over values, add -m. For a list, write [a,b]."
    lines = re.split("Config search path|    full_key", text)[0].strip().splitlines()
    cause = [str(error.__cause__).partition("\n")[0]] if error.__cause__ and len(lines) == 1 else []
    return "\n".join([*lines[:6], *cause])
