"""A table of results as a file: its rows' recipes, its columns' splits, and the published figures."""

from pathlib import Path
from typing import Self

from pydantic import Field, NonNegativeInt, model_validator

from edet.settings import Settings, find_yaml, read_yaml, shipped, validated

Figure = int | float | None


class Recipe(Settings):
    experiment: str | dict[str, str] | None = None  # or one for each `trained_on` among the columns
    train: tuple[str, ...] = ()  # overrides that change what is learnt
    test: tuple[str, ...] = ()  # those that do not, so that rows which differ only here share a run


class Row(Recipe):
    """One with no experiment shows its published figures alone."""

    name: str
    published: tuple[Figure, ...] | None = None  # one for each metric of each column; null where it is unreadable
    small: Recipe = Recipe()  # what it sets replaces the row's own in the small table


class Column(Settings):
    """A split, and the metrics shown for it."""

    title: str
    data: str
    metrics: tuple[str, ...] = Field(min_length=1)
    small: str | None = None  # the split in the small table, which leaves out columns that have none
    trained_on: str | None = None
    train: tuple[str, ...] = ()  # not applied in the small table
    test: tuple[str, ...] = ()


class Table(Settings):
    title: str
    note: str = ""
    decimals: NonNegativeInt = 2
    columns: tuple[Column, ...] = Field(min_length=1)
    rows: tuple[Row, ...] = Field(min_length=1)
    shrink: tuple[str, ...] = ()  # overrides that make a small recipe of an experiment that has no `_small` one

    @model_validator(mode="after")
    def _rows_fit_the_columns(self) -> Self:
        for row in self.rows:
            if row.published is not None and len(row.published) != len(self.cells):
                raise ValueError(f"'{row.name}' has {len(row.published)} published figures, not {len(self.cells)}")
            for experiments in (row.experiment, row.small.experiment):
                if isinstance(experiments, dict) and {column.trained_on for column in self.columns} - set(experiments):
                    raise ValueError(f"'{row.name}' needs an experiment for every column's trained_on")
        return self

    @property
    def cells(self) -> list[tuple[Column, str]]:
        """Along a row: each figure's column and metric."""
        return [(column, metric) for column in self.columns for metric in column.metrics]


def find_table(name: str | Path) -> Path:
    return find_yaml(str(name), Path(), shipped("tables"), "table")


def load_table(name: str | Path) -> Table:
    """`name` is a shipped table's, or the path of a YAML file."""
    path = find_table(name)
    return validated(Table, read_yaml(path), str(path))
