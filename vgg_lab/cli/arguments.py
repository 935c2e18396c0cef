"""Quoting command-line arguments for Hydra's grammar, which rejects or misreads many paths."""

import csv
import hashlib
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString

from vgg_lab.utils.errors import UserError

DIRECTORY_KEYS = ("resume", "hydra.run.dir", "hydra.sweep.dir")
FILE_KEYS = ("weights", "teacher", "data.root", "images", "content", "style", "picture")
TEXT_KEYS = (*DIRECTORY_KEYS, *FILE_KEYS, "label")
_OVERRIDE = re.compile(r"[+~]*[\w./@]+=|~[\w./@]+$")
_FLAGS_WITH_VALUE = re.compile(
    r"--(cfg|package|info|config-\w+|experimental-rerun)|-(c|p|i|c[pnd])"
)


@dataclass
class Arguments:
    """A command line, as Hydra's overrides and its flags."""

    overrides: list[str]
    flags: list[str]

    @classmethod
    def parse(cls, argv: Sequence[str]) -> "Arguments":
        arguments = cls([], [token for token in argv if not _OVERRIDE.match(token)])
        for previous, token in itertools.pairwise(["", *arguments.flags]):
            if not token.startswith("-") and not _FLAGS_WITH_VALUE.fullmatch(previous):
                invalid = f"{previous} {token}" if previous.startswith("--") else token
                raise UserError(
                    f"{invalid!r} is not of the form key=value, as in trainer.max_epochs=3 or, "
                    "with quotes for its space, data.root='my images'. See --help for the keys."
                )
        for override in filter(_OVERRIDE.match, argv):
            arguments.overrides.append(_quote_override(override, arguments.multirun))
        return arguments

    @property
    def multirun(self) -> bool:
        return "-m" in self.flags or "--multirun" in self.flags

    def get_value(self, key: str) -> str | None:
        """Return the text of the last override of `key`."""
        values = [item.partition("=")[2] for item in self.overrides if item.startswith(f"{key}=")]
        return values[-1] if values and values[-1] != "null" else None

    def list_fixed_keys(self) -> list[str]:
        """Return the keys that are the same in every job of a sweep."""
        parsed = OverridesParser.create().parse_overrides(self.overrides)
        return [item.key_or_group for item in parsed if not item.is_sweep_override()]


def parse_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quote_text(text: str) -> str:
    """Quote `text` so that Hydra's grammar reads it literally."""
    return QuotedString(text, Quote.single).with_quotes()


def format_directory_name(overrides: str) -> str:
    """Convert `overrides` to a directory name, with a hash if it is truncated or ambiguous."""
    name = re.sub(r"[^\w.=+-]+", "-", re.sub(r"[\[\]'\"]|(?<![^+])\++", "", overrides)).strip("-.")
    if len(name.encode()) > 100 or re.search(r"[^\w.=+,\[\]'-]", overrides):
        digest = hashlib.sha256(os.fsencode(overrides)).hexdigest()[:6]
        return f"{name.encode()[:100].decode(errors='ignore')}_{digest}"
    return name or "default"


def _quote_override(override: str, multirun: bool) -> str:
    prefix, _, value = override.partition("=")
    key = parse_key(override)
    if key not in TEXT_KEYS and value.lower() in ("yes", "no", "on", "off"):
        raise UserError(f"{override}: write true or false.")  # The string "no" would be truthy.
    if key not in TEXT_KEYS or value in ("", "null"):
        return override
    if os.path.exists(os.path.expanduser(value)):
        return f"{prefix}={_quote_path(value)}"
    if re.fullmatch(r"'.*'|\".*\"|(choice|glob)\(.*\)", value):
        return override
    if key in DIRECTORY_KEYS:  # These may contain interpolations, such as ${now:%F}
        return f"{prefix}={quote_text(os.path.expanduser(value))}"
    if multirun or re.fullmatch(r"\[.*\]", value):
        choices = re.findall(r"\[.*?\](?=,|$)|[^,]+", value) if multirun else [value]
        return f"{prefix}={','.join(map(_quote_paths, choices))}"
    return f"{prefix}={_quote_path(value)}"


def _quote_paths(text: str) -> str:
    if not re.fullmatch(r"\[.*\]", text):
        return text if text == "null" else _quote_path(text)
    quotechar = '"' if text.startswith('["') else "'"
    items = next(csv.reader([text[1:-1]], quotechar=quotechar, skipinitialspace=True), [])
    return f"[{','.join(map(_quote_path, items))}]"


def _quote_path(text: str) -> str:
    return quote_text(os.path.expanduser(text).replace("${", r"\${"))
