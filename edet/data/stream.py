"""Training batches as a pure function of the seed and the step, whatever the number of ranks."""

import math
from dataclasses import replace

import numpy as np
from torch.utils.data import Dataset

from edet.data.images import load_image
from edet.data.records import Record
from edet.data.transforms import InputConfig, collate, make_sample, object_slots
from edet.errors import EdetError
from edet.structures import Batch, Totals

_ORDER, _AUGMENTATION = 0, 1  # keep the two random streams apart


class TrainingStream(Dataset[list[Batch] | EdetError]):
    """Item `step` is this rank's share of that step's global batch, as one `Batch` per forward pass."""

    def __init__(
        self,
        records: list[Record],
        config: InputConfig,
        seed: int,
        batch_size: int,
        images_per_pass: int,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.records, self.config, self.seed, self.batch_size = records, config, seed, batch_size
        share = np.array_split(np.arange(batch_size), world_size)[rank]
        self.passes = np.array_split(share, math.ceil(len(share) / images_per_pass))
        self.steps_per_epoch = math.ceil(len(records) / batch_size)
        self._portrait = np.array([record.height > record.width for record in records])
        self._epochs: dict[int, np.ndarray] = {}

    def global_batch(self, step: int) -> list[Record]:
        epoch, row = divmod(step, self.steps_per_epoch)
        if epoch not in self._epochs:
            random = np.random.default_rng([self.seed, _ORDER, epoch])
            # Wraps around to fill the last batch. Like shapes go together, which halves the padding.
            order = np.resize(random.permutation(len(self.records)), self.steps_per_epoch * self.batch_size)
            order = order[np.argsort(self._portrait[order], kind="stable")]
            self._epochs = {epoch: random.permutation(order.reshape(-1, self.batch_size))}
        return [self.records[index] for index in self._epochs[epoch][row]]

    def __getitem__(self, step: int) -> list[Batch] | EdetError:
        """An error is returned, as one raised in a loader's worker would arrive wrapped in its traceback."""
        try:
            return self.batches(step)
        except EdetError as error:
            return error

    def batches(self, step: int) -> list[Batch]:
        records, config = self.global_batch(step), self.config
        random = np.random.default_rng([self.seed, _AUGMENTATION, step])
        short_sides = random.choice(config.train_short_sides, len(records)).tolist()
        flips = random.random(len(records)) < config.flip
        seeds = random.integers(2**31, size=len(records)).tolist()
        sizes = [config.resized(r.height, r.width, side) for r, side in zip(records, short_sides, strict=True)]
        canvas, totals = config.canvas(sizes), Totals.of([int(record.trainable.sum()) for record in records])

        batches = []
        for places in self.passes:
            samples = []
            for place in places:
                record, seen = records[place], records[place].trainable
                targets = record.boxes[seen], record.labels[seen]
                sample = make_sample(load_image(record.image), sizes[place], *targets, flips[place], seeds[place])
                samples.append(replace(sample, view=f"{record.origin} {sizes[place]} {flips[place]} {canvas}"))
            batches.append(collate(samples, canvas, object_slots(totals.most_objects), totals))
        return batches
