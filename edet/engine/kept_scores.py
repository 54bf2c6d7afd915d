"""A finished run's figures, kept in its folder for as long as nothing that they depend on changes."""

import hashlib
import json
from functools import cache, cached_property
from pathlib import Path

from edet.config import Config
from edet.data.records import Split
from edet.engine.run import Run
from edet.files import blamed_on, read_text, write_text
from edet.metrics.boxes import Metrics

_SETTINGS = {"model": True, "input": True, "runtime": {"precision"}}


class KeptScores:
    def __init__(self, run: Run) -> None:
        self.run = run

    def get(self, config: Config, split: Split) -> Metrics | None:
        if not (path := self._path(config, split)).exists():
            return None
        with blamed_on(path, "file of kept scores (delete it to score again)"):
            return json.loads(read_text(path))["metrics"]

    def put(self, config: Config, split: Split, metrics: Metrics) -> None:
        changes = {key: new for key, (_, new) in self.run.config.differences(config).items()}
        entry = {"data": split.name, "settings": changes, "metrics": metrics}
        write_text(self._path(config, split), json.dumps(entry, indent=1))

    @cached_property
    def _weights_digest(self) -> bytes:
        with self.run.weights_path().open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    def _path(self, config: Config, split: Split) -> Path:
        """Named by the weights, the code, the settings and the labels: by all but the pixels and the machine."""
        digest = hashlib.sha256(self._weights_digest + _code_digest())
        digest.update(repr((config.model_dump(include=_SETTINGS), split.name, split.classes)).encode())  # type: ignore[arg-type]
        for record in split.records:
            digest.update(record.id.encode())
            for column in (record.boxes, record.labels, record.difficult, record.crowd, record.kitti_rows):
                digest.update(b"" if column is None else column.tobytes())
        return self.run.folder / "scores" / f"{digest.hexdigest()[:16]}.json"


@cache
def _code_digest() -> bytes:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest()
