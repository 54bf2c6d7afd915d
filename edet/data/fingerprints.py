"""Telling that two splits hold the same image, whatever it is called and wherever it has been moved."""

import hashlib

from edet.data.records import Record


def fingerprints(records: list[Record], like: list[Record] | None = None) -> set[str]:
    """With `like`, files that cannot equal one of those are not read."""
    sizes = None if like is None else {_size(record) for record in like}
    return {mark for record in records for mark in _marks(record, sizes)}


def seen_before(records: list[Record], known: set[str]) -> list[bool]:
    sizes = {mark.partition("-")[0] for mark in known}
    return [not known.isdisjoint(_marks(record, sizes)) for record in records]


def _marks(record: Record, sizes: set[str] | None) -> list[str]:
    """Its file's size and hash; and its name, if it has no file or is a changed copy of a photograph."""
    size = _size(record)
    marks = [f"name-{_digest(record.scene.encode())}"] if record.copy_of or not size else []
    if record.file and size and (sizes is None or size in sizes):
        marks.append(f"{size}-{_digest(record.file.read_bytes())}")
    return marks


def _size(record: Record) -> str:
    return str(record.file.stat().st_size) if record.file and record.file.is_file() else ""


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
