"""Which runs and scorings a table needs."""

import hashlib
import logging
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from edet.config import Config, find_experiment, load_config, shipped_experiments
from edet.data.catalog import parse_name
from edet.engine.predictor import for_testing
from edet.engine.run import Run
from edet.engine.sources import with_architecture
from edet.errors import EdetError
from edet.report.table_files import Column, Row, Table

log = logging.getLogger(__name__)

State = Literal["to train", "to resume", "finished", "taken by something else"]


@dataclass(frozen=True)
class Training:
    experiment: str  # a shipped name or a path
    overrides: tuple[str, ...]
    folder: Path

    @property
    def config(self) -> Config:
        return load_config(self.experiment, self.overrides)

    @property
    def command(self) -> str:
        return shlex.join(["edet", "train", self.experiment, *self.overrides, "--out", str(self.folder)])

    def state(self) -> State:
        try:
            stored = Run.open(self.folder) if Run.has_progress(self.folder) else None
            config = with_architecture(self.config, self.folder) if stored else self.config
            Run(self.folder, config, stored.classes if stored else ()).refuse_if_taken()
        except EdetError as error:
            log.warning("%s", str(error).replace(" Choose another --out.", ""))
            return "taken by something else"
        return "to train" if stored is None else "finished" if stored.finished else "to resume"


@dataclass(frozen=True)
class Scoring:
    row: int
    column: Column
    seed: int
    data: str
    overrides: tuple[str, ...]


Plan = dict[Training, list[Scoring]]


def plan_table(table: Table, home: Path, runs: Path, seeds: int, small: bool, overrides: Sequence[str]) -> Plan:
    """Every row's first seed comes before any second one. Experiment files are looked for in `home`, and
    `overrides` apply to all of them."""
    if seeds < 1 or any(override.partition("=")[0].strip() == "seed" for override in overrides):
        raise EdetError("Ask for 1 or more seeds with --seeds, which count from 0, and not with seed=N.")
    plan: Plan = {}
    machine = tuple(override for override in overrides if override.startswith("runtime"))
    for seed in range(seeds):
        for number, row in enumerate(table.rows):
            for column, experiment, train, test in _recipes(table, row, home, small):
                learning = (*train, *(override for override in overrides if override not in machine))
                name = tagged(Path(experiment).stem, learning + _changed_pass(experiment, learning, machine))
                folder = runs / (f"{name}-seed{seed}" if seed else name)
                training = Training(experiment, (*learning, *machine, f"seed={seed}"), folder)
                data = column.small if small and column.small else column.data
                parse_name(data)  # this and the next line: a mistake shows before any training
                for_testing(training.config, test)
                plan.setdefault(training, []).append(Scoring(number, column, seed, data, (*test, *machine)))
    if small and not plan:
        raise EdetError("This table has no small form: none of its columns names a `small` split.")
    return plan


def _recipes(
    table: Table, row: Row, home: Path, small: bool
) -> Iterator[tuple[Column, str, tuple[str, ...], tuple[str, ...]]]:
    """For each column: the experiment, and its overrides in training and in testing."""
    recipe = row.model_copy(update=row.small.model_dump(exclude_unset=True)) if small else row
    for column in table.columns:
        if recipe.experiment is None or (small and column.small is None):
            continue
        name = recipe.experiment if isinstance(recipe.experiment, str) else recipe.experiment[str(column.trained_on)]
        train = (*(() if small else column.train), *recipe.train)
        if small and row.small.experiment is None:
            if f"{name}_small" in shipped_experiments():
                name = f"{name}_small"
            elif table.shrink:
                train += table.shrink
            else:
                raise EdetError(
                    f"'{row.name}' has no small recipe. Name one in its `small`, or set the table's `shrink`."
                )
        experiment = name if name in shipped_experiments() else str(find_experiment(name, home))
        yield column, experiment, train, (*column.test, *recipe.test)


def _changed_pass(experiment: str, learning: tuple[str, ...], machine: tuple[str, ...]) -> tuple[str, ...]:
    """A recipe that sets images_per_pass may have a loss or a batch norm that works within a pass."""
    own, here = (load_config(experiment, learning + more).runtime for more in ((), machine))
    changed = "images_per_pass" in own.model_fields_set and here.images_per_pass != own.images_per_pass
    return (f"images_per_pass={here.images_per_pass}",) * changed


def tagged(name: str, overrides: tuple[str, ...]) -> str:
    """A file name: the bare one if nothing is overridden, and the same for the same overrides."""
    if not overrides:
        return name
    keys = [re.sub(r"\W", "", override.partition("=")[0].rpartition(".")[2]) for override in overrides]
    return "-".join([name, *keys[:2], hashlib.sha256(repr(overrides).encode()).hexdigest()[:6]])
