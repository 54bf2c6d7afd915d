"""Filling a table: train what is missing, and score what has not been scored.

With several ranks, only the first reads and writes the run folders.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from edet import distributed
from edet.data.catalog import Catalog
from edet.data.checks import first_gap, read_checked
from edet.engine.devices import choose_device, process_group
from edet.engine.evaluation import score_model
from edet.engine.kept_scores import KeptScores
from edet.engine.predictor import for_testing, predictor_of
from edet.engine.run import Run
from edet.engine.scoring import require_apart
from edet.engine.table_plan import Scoring, Training, plan_table, tagged
from edet.engine.training import train_and_test
from edet.errors import EdetError, StoppedError, suggest
from edet.files import write_text
from edet.metrics.boxes import Metrics
from edet.report.comparison import Comparison
from edet.report.table_files import Column, find_table, load_table

log = logging.getLogger(__name__)


class TableMaker:
    def __init__(self, name: str | Path, runs: Path, seeds: int, small: bool, overrides: Sequence[str]) -> None:
        path = find_table(name)
        self.table, self.small, self.overrides, self.catalog = load_table(path), small, tuple(overrides), Catalog()
        self.plan = plan_table(self.table, path.parent, runs, seeds, small, overrides)
        learning = tuple(override for override in overrides if not override.startswith("runtime"))
        self.saved_as = runs / "tables" / tagged(path.stem + "-small" * small, learning)
        self.measured: list[dict[Column, dict[int, Metrics]]] = [{} for _ in self.table.rows]
        self.gaps: list[str] = []

    def describe(self) -> str:
        """The runs, each with its command, and the data."""
        self._survey()
        lines = [self.table.title, "", "Runs:"]
        for training, scorings in self.plan.items():
            lines += [f"  {self.states[training]}, for {self._rows(scorings)}:", f"    {training.command}"]
        lines += ["", "Data:"]
        lines += [f"  missing: {gap}" if gap else f"  present: {spec}" for spec, gap in self.missing.items()]
        if weights := ", ".join(dict.fromkeys(filter(None, (each.config.model.weights for each in self.plan)))):
            lines += ["", f"Weights, fetched when a run starts unless they are a folder: {weights}"]
        return "\n".join(lines)

    def fill(self, train: bool = True) -> Comparison:
        """Goes on past missing data and past a run that fails, and names each among the result's gaps."""
        devices = (training.config.runtime.device for training in self.plan)
        with process_group(choose_device(next(devices, "cpu"))):
            self._survey()
            for gap in filter(None, self.missing.values()):
                self._note(f"Missing: {gap}")
            for training, scorings in self.plan.items():
                if possible := [scoring for scoring in scorings if not self.missing[scoring.data]]:
                    with self._going_on(possible):
                        if self._finish(training, possible, train):
                            self._score(training, possible)
                            self._save("The command had not ended.")
            return self._save()

    def _survey(self) -> None:
        states = [training.state() for training in self.plan] if distributed.is_main() else []
        self.states = dict(zip(self.plan, distributed.value_of_main(states), strict=True))
        specs = [(*self._data_to_learn(run), *(each.data for each in scorings)) for run, scorings in self.plan.items()]
        self.missing = {spec: first_gap(self.catalog, spec) for spec in dict.fromkeys(sum(specs, ()))}

    def _data_to_learn(self, training: Training) -> tuple[str, ...]:
        return () if self.states[training] == "finished" else training.config.data_to_learn

    def _finish(self, training: Training, scorings: list[Scoring], train: bool) -> bool:
        """Whether the run has its final weights now."""
        if self.states[training] == "taken by something else":
            raise EdetError(f"{training.folder} holds other files or settings. Move it, or choose another --runs.")
        for spec in training.config.data_to_fit:
            for scoring in () if first_gap(self.catalog, spec) else scorings:
                require_apart(self.catalog.read(spec), self.catalog.read(scoring.data))
        if self.states[training] == "finished":
            return True
        if not train or any(self.missing[spec] for spec in self._data_to_learn(training)):
            return False
        log.info("\n%s", training.command)
        train_and_test(training.experiment, training.overrides, training.folder, testing=False)
        return True

    def _score(self, training: Training, scorings: list[Scoring]) -> None:
        main = distributed.is_main()
        (run,) = distributed.value_of_main([Run.open(training.folder)] if main else [])
        store = KeptScores(run)
        # Splits with the same overrides are scored together, as they may share their images.
        for overrides in dict.fromkeys(scoring.overrides for scoring in scorings):
            group = [scoring for scoring in scorings if scoring.overrides == overrides]
            with self._going_on(group):
                config = for_testing(run.config, overrides)
                kept = {each.data: store.get(config, self.catalog.read(each.data)) for each in group if main}
                kept = distributed.value_of_main(kept)
                if unscored := [spec for spec, metrics in kept.items() if metrics is None]:
                    log.info("Scoring %s %s", run.folder, " ".join(overrides))
                    weights = distributed.value_of_main(run.load_weights() if main else {})
                    predictor = predictor_of(run, training.config.runtime.device, False, overrides, weights)
                    for scores in score_model(predictor, read_checked(self.catalog, unscored)):
                        kept[scores.split] = scores.metrics
                        if main:
                            store.put(config, self.catalog.read(scores.split), scores.metrics)
                for scoring in group:
                    self._enter(scoring, kept[scoring.data] or {})

    def _enter(self, scoring: Scoring, metrics: Metrics) -> None:
        for key in scoring.column.metrics:
            if key not in metrics:
                self._note(f"{scoring.data} has no metric '{key}'. {suggest(key, metrics)}")
        shown = {key: metrics.get(key) for key in scoring.column.metrics}
        self.measured[scoring.row].setdefault(scoring.column, {})[scoring.seed] = shown

    @contextmanager
    def _going_on(self, scorings: list[Scoring]) -> Iterator[None]:
        try:
            yield
        except EdetError as error:
            if isinstance(error, StoppedError) or distributed.world_size() > 1:  # ranks must stay in step
                raise
            self._note(f"{self._rows(scorings)}, seed {scorings[0].seed}, failed: {error}")

    def _note(self, gap: str) -> None:
        if gap not in self.gaps:
            self.gaps.append(gap)
            log.warning("%s", gap)

    def _rows(self, scorings: list[Scoring]) -> str:
        return ", ".join(dict.fromkeys(self.table.rows[scoring.row].name for scoring in scorings))

    def _save(self, *more_gaps: str) -> Comparison:
        comparison = Comparison(self.table, self.small, self.measured, self.overrides, (*self.gaps, *more_gaps))
        if distributed.is_main():
            texts = comparison.markdown(), comparison.latex(), json.dumps(comparison.figures(), indent=1)
            for suffix, text in zip(("md", "tex", "json"), texts, strict=True):
                write_text(Path(f"{self.saved_as}.{suffix}"), text + "\n")
        return comparison
