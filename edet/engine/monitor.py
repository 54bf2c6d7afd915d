"""What a person watching a run sees: the progress bar and TensorBoard."""

from pathlib import Path

import numpy as np
from PIL import Image

from edet import distributed
from edet.metrics.boxes import Metrics
from edet.progress import progress_bar


class Monitor:
    """Does nothing on ranks other than the first."""

    def __init__(self, folder: Path, steps_done: int, steps: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import, and only training needs it

        self.bar = progress_bar(
            desc="training",
            initial=steps_done,
            total=steps,
            unit="step",
            smoothing=0.05,
        )
        # Purging hides what a killed run logged after its last checkpoint.
        self.writer = SummaryWriter(str(folder), purge_step=steps_done + 1) if distributed.is_main() else None

    def advance(self) -> None:
        self.bar.update()

    def scalars(self, step: int, group: str, values: Metrics) -> None:
        if "total" in values:
            self.bar.set_postfix(loss=values["total"], refresh=False)
        if self.writer is not None:
            for name, value in values.items():
                if value is not None:
                    self.writer.add_scalar(f"{group}/{name}", value, step)

    def pictures(self, step: int, pictures: list[Image.Image]) -> None:
        if self.writer is not None:
            for number, picture in enumerate(pictures):
                self.writer.add_image(f"samples/{number}", np.array(picture), step, dataformats="HWC")

    def flush(self) -> None:
        if self.writer is not None:
            self.writer.flush()

    def close(self) -> None:
        self.bar.close()
        if self.writer is not None:
            self.writer.close()
