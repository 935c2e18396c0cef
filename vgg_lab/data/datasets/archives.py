"""Zip and tar files, which are unpacked once into the cache."""

import contextlib
import functools
import lzma
import shutil
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from vgg_lab.data.datasets.cache import get_cached_directory
from vgg_lab.data.datasets.labels import match_split_name
from vgg_lab.data.listing import is_ignored_name, list_entries
from vgg_lab.utils.errors import UserError

TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
SUFFIXES = (".zip", *TAR_SUFFIXES)
MAX_UNPACKED_BYTES = 500 * 10**9
MAX_COMPRESSION_RATIO = 200  # of an archive that unpacks to more than _RATIO_FREE_BYTES
MAX_MEMBERS = 10_000_000
_RATIO_FREE_BYTES = 10**9
_UTF8_FLAG = 0x800
_FORMAT_ERRORS = (zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


def is_archive(path: Path) -> bool:
    """Return whether `path` is a zip or tar file."""
    return path.is_file() and path.name.lower().endswith(SUFFIXES)


def extract_archive(file: Path) -> Path:
    """Unpack an archive into the cache, and return its root below any wrapper directories."""
    SizeLimit(file).add(file.stat().st_size)  # before the cache reads all of it
    extract = _extract_zip if file.suffix.lower() == ".zip" else _extract_tar
    root = get_cached_directory([file], "archives", functools.partial(extract, file))
    while len(children := list_entries(root) + list_entries(root, directories=False)) == 1:
        (child,) = children
        if not (child.is_dir() and list_entries(child)) or match_split_name(child.name):
            break
        root = child
    return root


@contextlib.contextmanager
def open_tar(file: Path) -> Iterator[tarfile.TarFile]:
    """Open a tar file to iterate over. Truncation and bad checksums raise UserError."""
    with _wrap_read_errors(file), tarfile.open(file, tarinfo=_StrictTarInfo) as archive:
        yield archive
        while archive.fileobj.read(1 << 20):
            pass  # gzip verifies its checksum at the end of the stream


class SizeLimit:
    """Sums the sizes of an archive's members, and raises UserError above a limit."""

    def __init__(self, file: Path) -> None:
        self.file, self.byte_count, self.member_count = file, 0, 0
        max_bytes = max(_RATIO_FREE_BYTES, MAX_COMPRESSION_RATIO * file.stat().st_size)
        self.max_bytes = min(MAX_UNPACKED_BYTES, max_bytes)

    def add(self, size: int) -> None:
        self.byte_count, self.member_count = self.byte_count + size, self.member_count + 1
        if self.byte_count > self.max_bytes or self.member_count > MAX_MEMBERS:
            raise UserError(
                f"{self.file} is over the limit for archives: {MAX_MEMBERS:,} members, "
                f"{MAX_UNPACKED_BYTES / 1e9:g} GB unpacked, and above 1 GB, "
                f"{MAX_COMPRESSION_RATIO} times its own size. If you trust it, unpack it and set "
                "data.root to the directory."
            )


class _StrictTarInfo(tarfile.TarInfo):
    """tarfile treats a truncated or corrupt header as the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"it is truncated or corrupt ({error})") from None


@contextlib.contextmanager
def _wrap_read_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        name = Path(error.filename).name
        raise UserError(f"Cannot unpack {file}: two members collide at {name}.") from None
    except (OSError, EOFError, RuntimeError, UnicodeError, *_FORMAT_ERRORS) as error:
        raise UserError(f"Cannot unpack {file}: {error}") from None


def _extract_zip(file: Path, directory: Path) -> None:
    with _wrap_read_errors(file), zipfile.ZipFile(file) as archive:
        limit, members = SizeLimit(file), dict[str, zipfile.ZipInfo]()
        seen_names: set[str] = set()
        for member in archive.infolist():
            limit.add(member.file_size)
            name = member.filename
            if not member.flag_bits & _UTF8_FLAG:  # `zip -r` and macOS write UTF-8 without it
                with contextlib.suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            if path := _normalize_name(file, name, name.endswith(("/", "\\")), seen_names):
                members[path] = member
        for name, member in members.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            with archive.open(member) as source, (directory / name).open("xb") as target:
                shutil.copyfileobj(source, target)


def _extract_tar(file: Path, directory: Path) -> None:
    limit, seen_names = SizeLimit(file), set[str]()
    with open_tar(file) as archive:
        for member in archive:
            limit.add(member.size)
            if name := _normalize_name(file, member.name, member.isdir(), seen_names):
                if (directory / name).exists():  # on a file system that ignores case
                    raise FileExistsError(0, "", name)
                # The filter keeps every link inside the directory.
                archive.extract(member.replace(name=name, deep=False), directory, filter="data")


def _normalize_name(file: Path, name: str, is_directory: bool, seen_names: set[str]) -> str | None:
    """Return a member's relative path and add it to `seen_names`, or None if it is not needed."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
    if ".." in parts or (parts and parts[0].endswith(":")):
        raise UserError(f"Cannot unpack {file}: the member {name} is outside the archive.")
    if is_directory or not parts or is_ignored_name(parts[-1]):
        return None
    path = "/".join(parts)
    if (key := unicodedata.normalize("NFC", path)) in seen_names:
        raise UserError(f"Cannot unpack {file}: two members collide at {path}.")
    seen_names.add(key)
    return path
