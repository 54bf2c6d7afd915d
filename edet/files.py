"""Finding and reading the user's files, and writing files so that a crash leaves the old or the new one."""

import errno
import hashlib
import os
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote
from uuid import uuid4

from edet.errors import EdetError

# In MB. Large ones hold a whole split's labels or results; COCO train2017's labels have 470.
SMALL_FILE, LARGE_FILE = 100, 8000
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LONGEST_NAME = 230  # leaves room for a suffix within the usual 255 bytes


def require_size(path: Path, most_megabytes: int = SMALL_FILE) -> None:
    if (megabytes := path.stat().st_size / 1e6) > most_megabytes:
        raise EdetError(f"{path} has {megabytes:,.1f} MB, and edet reads no such file above {most_megabytes:,} MB.")


def read_text(path: Path, most_megabytes: int = SMALL_FILE) -> str:
    require_size(path, most_megabytes)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise EdetError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def read_lines(path: Path) -> list[str]:
    """Without blank ones, or spaces at their ends."""
    return list(filter(None, map(str.strip, read_text(path).splitlines())))


def parse_lines[Row](path: Path, parse: Callable[[list[str]], Row]) -> list[Row]:
    """`parse` takes the words of each line that has any. Its ValueError becomes an error that names the line."""
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            rows += [parse(line.split())] if line.strip() else []
        except ValueError as error:
            raise EdetError(f"{path}, line {number}: {error}") from error
    return rows


def require_distinct(values: Iterable[Hashable], what: str, origin: object) -> None:
    for value, count in Counter(values).most_common(1):
        if count > 1:
            raise EdetError(f"{origin} lists the {what} {value} {count} times.")


@contextmanager
def blamed_on(path: Path, kind: str) -> Iterator[None]:
    """Turns what goes wrong in picking a parsed file apart into an error that names the file."""
    try:
        yield
    except KeyError as error:
        raise EdetError(f"{path} is not a valid {kind}: the key {error} is missing") from error
    except (AttributeError, IndexError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise EdetError(f"{path} is not a valid {kind}: {error}") from error


def files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """At any depth, without hidden files and what macOS adds to archives."""
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # a link that leads back up
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path for path in found if path.suffix.lower() in suffixes)


def require_suffix(out: Path, suffix: str) -> None:
    """So that a slip cannot overwrite weights or labels."""
    if out.suffix.lower() != suffix or out.is_dir():
        raise EdetError(f"--out must name a file that ends in {suffix}, not {out}.")


def file_name(text: str, safe: str = "") -> str:
    """One file's name for any text: escaped as in a URL, and if too long, its end after a hash of it all."""
    name = quote(text, safe)
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{hashlib.sha256(name.encode()).hexdigest()[:12]}-{name[-_LONGEST_NAME // 2 :]}"


@contextmanager
def naming_a_full_disk(path: Path) -> Iterator[None]:
    """A failed write does not say where it went."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM and error.__cause__ is None:
            raise OSError(error.errno, f"{error.strerror}. What was there before is unchanged", str(path)) from error
        raise


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a scratch path that replaces `path` once the block has ended without an error.

    `durable` also waits for the disk, which guards against a power cut but is too slow for many small files.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name[:50]}.{uuid4().hex[:8]}.partial")  # two commands may write one file
    try:
        with naming_a_full_disk(path):
            yield scratch
            if durable:
                with scratch.open("rb+") as written:
                    os.fsync(written.fileno())
            scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
