"""Filling a table: train what is missing, score what has not been scored, and keep both."""

import hashlib
import json
import logging
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from edet import distributed
from edet.data.catalog import Catalog
from edet.data.checks import first_gap, read_checked
from edet.engine.devices import choose_device, process_group
from edet.engine.evaluation import score_model
from edet.engine.predictor import predictor_of
from edet.engine.run import Run
from edet.engine.scoring import require_apart
from edet.engine.table_plan import Scoring, Training, plan_table
from edet.engine.training import train_and_test
from edet.errors import EdetError, StoppedError, suggest
from edet.files import blamed_on, read_text, write_text
from edet.metrics.boxes import Metrics
from edet.report.comparison import Comparison
from edet.report.table_files import Column, find_table, load_table

log = logging.getLogger(__name__)


class TableMaker:
    def __init__(self, name: str | Path, runs: Path, seeds: int, small: bool, overrides: Sequence[str]) -> None:
        path = find_table(name)
        self.table, self.small, self.catalog = load_table(path), small, Catalog()
        self.plan = plan_table(self.table, path.parent, runs, seeds, small, overrides)
        self.states = {training: training.state() for training in self.plan}
        self.saved_as = runs / "tables" / f"{path.stem}{'-small' * small}"
        specs = (spec for training in self.plan for spec in self._data_of(training))
        self.missing = {spec: first_gap(self.catalog, spec) for spec in dict.fromkeys(specs)}

    def describe(self) -> str:
        """The runs, each with its command, and the data."""
        lines = [self.table.title, "", "Runs:"]
        for training, scorings in self.plan.items():
            rows = ", ".join(dict.fromkeys(self.table.rows[scoring.row].name for scoring in scorings))
            lines += [f"  {self.states[training]}, for {rows}:", f"    {training.command}"]
        lines += ["", "Data:"]
        lines += [f"  {'missing: ' + str(gap) if gap else 'present: ' + spec}" for spec, gap in self.missing.items()]
        if weights := {training.config.model.weights: None for training in self.plan if training.config.model.weights}:
            lines += [
                "",
                f"Weights, fetched when a run starts unless they are a folder: {', '.join(map(str, weights))}",
            ]
        return "\n".join(lines)

    def fill(self, train: bool = True) -> Comparison:
        """Goes on past missing data and past a run that fails, and names each among the result's gaps."""
        gaps = [f"Missing: {gap}" for gap in self.missing.values() if gap]
        for gap in gaps:
            log.warning("%s", gap)
        measured: list[dict[Column, dict[int, Metrics]]] = [{} for _ in self.table.rows]
        devices = (training.config.runtime.device for training in self.plan)
        with process_group(choose_device(next(devices, "cpu"))):
            for training, scorings in self.plan.items():
                possible = [scoring for scoring in scorings if not self.missing[scoring.data]]
                try:
                    if possible and self._finish(training, possible, train):
                        for scoring, metrics in zip(possible, self._score(training, possible), strict=True):
                            measured[scoring.row].setdefault(scoring.column, {})[scoring.seed] = metrics
                        self._save(Comparison(self.table, self.small, measured, ("The command had not ended.",)))
                except EdetError as error:
                    if isinstance(error, StoppedError) or distributed.world_size() > 1:  # ranks must stay in step
                        raise
                    gaps.append(f"{training.folder.name} failed: {error}")
                    log.warning("%s", gaps[-1])
            comparison = Comparison(self.table, self.small, measured, tuple(gaps))
            self._save(comparison)
        return comparison

    def _data_of(self, training: Training) -> list[str]:
        return [*self._data_to_learn(training), *(scoring.data for scoring in self.plan[training])]

    def _data_to_learn(self, training: Training) -> tuple[str, ...]:
        return () if self.states[training] == "finished" else (*training.config.data.train, *_fitted_on(training))

    def _finish(self, training: Training, scorings: list[Scoring], train: bool) -> bool:
        """Whether the run has its final weights now."""
        for spec in _fitted_on(training):
            for scoring in scorings if not first_gap(self.catalog, spec) else ():
                require_apart(self.catalog.read(spec), self.catalog.read(scoring.data))
        if self.states[training] == "finished":
            return True
        if not train or any(self.missing[spec] for spec in self._data_to_learn(training)):
            return False
        log.info("\n%s", training.command)
        train_and_test(training.experiment, training.overrides, training.folder, testing=False)
        return True

    def _score(self, training: Training, scorings: list[Scoring]) -> list[Metrics]:
        """Splits with the same overrides are scored together, as they may share their images."""
        paths = {scoring: training.folder / "scores" / f"{self._fingerprint(scoring)}.json" for scoring in scorings}
        kept = distributed.value_of_main({scoring: _read(path) for scoring, path in paths.items() if path.exists()})
        for overrides in dict.fromkeys(scoring.overrides for scoring in scorings if scoring not in kept):
            group = [scoring for scoring in scorings if scoring not in kept and scoring.overrides == overrides]
            log.info("Scoring %s %s", training.folder, " ".join(overrides))
            predictor = predictor_of(Run.open(training.folder), training.config.runtime.device, False, overrides)
            splits = read_checked(self.catalog, [scoring.data for scoring in group])
            for scoring, scores in zip(group, score_model(predictor, splits), strict=True):
                kept[scoring] = scores.metrics
                if distributed.is_main():
                    entry = {"data": scoring.data, "overrides": overrides, "metrics": scores.metrics}
                    write_text(paths[scoring], json.dumps(entry, indent=1))
        for scoring in scorings:
            for key in set(scoring.column.metrics) - kept[scoring].keys():
                raise EdetError(f"{scoring.data} has no metric '{key}'. {suggest(key, kept[scoring])}")
        return [kept[scoring] for scoring in scorings]

    def _fingerprint(self, scoring: Scoring) -> str:
        """Of all that a finished run's figures depend on, but for the pixels and the machine."""
        split = self.catalog.read(scoring.data)
        digest = hashlib.sha256(repr((version("edet"), scoring.data, scoring.overrides, split.classes)).encode())
        for record in split.records:
            digest.update(record.id.encode())
            for column in (record.boxes, record.labels, record.difficult, record.crowd, record.kitti_rows):
                digest.update(b"" if column is None else column.tobytes())
        return digest.hexdigest()[:16]

    def _save(self, comparison: Comparison) -> None:
        if distributed.is_main():
            texts = comparison.markdown(), comparison.latex(), json.dumps(comparison.figures(), indent=1)
            for suffix, text in zip(("md", "tex", "json"), texts, strict=True):
                write_text(Path(f"{self.saved_as}.{suffix}"), text + "\n")


def _fitted_on(training: Training) -> tuple[str, ...]:
    config = training.config
    return config.data.fit if config.model.needs_fitting else ()


def _read(path: Path) -> Metrics:
    with blamed_on(path, "file of kept scores (delete it to score again)"):
        return json.loads(read_text(path))["metrics"]
