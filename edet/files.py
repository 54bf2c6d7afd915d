"""Reading the user's text files, and writing files so that a crash leaves the old or the new one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edet.errors import EdetError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise EdetError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


@contextmanager
def blamed_on(path: Path, kind: str) -> Iterator[None]:
    """Turns what goes wrong in picking a parsed file apart into an error that names the file."""
    try:
        yield
    except KeyError as error:
        raise EdetError(f"{path} is not a valid {kind}: the key {error} is missing") from error
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise EdetError(f"{path} is not a valid {kind}: {error}") from error


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a scratch path that replaces `path` once the block has ended without an error.

    `durable` also waits for the disk, which guards against a power cut but is too slow for many small files.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    try:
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
