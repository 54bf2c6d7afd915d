"""The training loop."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.contrib.logging import logging_redirect_tqdm

from edet import distributed
from edet.data.images import load_image
from edet.data.records import Split
from edet.data.stream import TrainingStream
from edet.engine.evaluation import score_model
from edet.engine.learner import GRADIENT_NORM, Learner, learning_rate
from edet.engine.monitor import Monitor
from edet.engine.predictor import Predictor
from edet.engine.run import Run
from edet.errors import EdetError, StoppedError
from edet.report.drawing import draw_detections
from edet.report.tables import summary_table
from edet.structures import Batch

log = logging.getLogger(__name__)

_SAMPLE_PICTURES = 4
_MOST_WORKERS = 8
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Loop:
    def __init__(self, run: Run, learner: Learner, stream: TrainingStream, validation: list[Split]) -> None:
        self.run, self.config, self.learner, self.stream, self.validation = (
            run,
            run.config,
            learner,
            stream,
            validation,
        )
        self.monitor = Monitor(run.folder / "tensorboard", learner.steps_done, self.config.train.steps)
        self.unread: list[dict[str, Tensor]] = []  # each step's values, kept on the device until logged

    def run_to_end(self) -> bool:
        """Returns whether a request to stop came too late to cut the training short."""
        train, runtime = self.config.train, self.config.runtime
        evaluation_steps = {train.steps * (number + 1) // train.evaluations for number in range(train.evaluations)}
        with closing(self.monitor), logging_redirect_tqdm(), _stop_requests() as stop_requested:
            for batches in self._loader():
                if isinstance(batches, EdetError):
                    raise batches
                # Dropout and the like: reseeding each step makes resuming exact with no generator to save.
                entropy = [self.config.seed, self.learner.steps_done, distributed.rank()]
                torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
                self.unread.append(self.learner.step(batches))
                self.monitor.advance()

                step = self.learner.steps_done
                saving = step % runtime.checkpoint_every == 0 or step == train.steps or step in evaluation_steps
                stopping_alone = stop_requested.is_set() and distributed.world_size() == 1
                if not (saving or stopping_alone or step % runtime.log_every == 0):
                    continue
                self._check_and_log()
                stopping = any(distributed.gather_objects(stop_requested.is_set()))
                if step in evaluation_steps:
                    self._validate()
                if (saving or stopping) and distributed.is_main():
                    self.monitor.flush()  # a resumed run will not log these steps again
                    self.run.save_checkpoint(self.learner.state_dict())
                if stopping and step < train.steps:
                    distributed.gather_objects(None)  # no rank exits while the first is still writing
                    raise StoppedError(
                        f"Stopped and saved at step {step} of {train.steps}. Run the same command to resume."
                    )
        return any(distributed.gather_objects(stop_requested.is_set()))

    def _loader(self) -> DataLoader[list[Batch] | EdetError]:
        on_gpu, workers = self.learner.device.type == "cuda", self.config.runtime.workers
        if workers is None:
            cores_per_rank = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            workers = min(_MOST_WORKERS, cores_per_rank) if on_gpu else 0
        steps = range(self.learner.steps_done, self.config.train.steps)
        return DataLoader(
            self.stream, None, sampler=steps, num_workers=workers, pin_memory=on_gpu, worker_init_fn=_ignore_signals
        )

    def _check_and_log(self) -> None:
        """Runs before every checkpoint, on values that all ranks share, so no NaN is saved and all stop together."""
        names, step = list(self.unread[0]), self.learner.steps_done
        values = distributed.sum_over_ranks(torch.stack([torch.stack(list(row.values())) for row in self.unread])).cpu()
        self.unread.clear()
        for row, column in (~values.isfinite()).nonzero().tolist():
            failed = step - len(values) + row
            images = ", ".join(record.id for record in self.stream.global_batch(failed))
            raise EdetError(
                f"Training diverged: '{names[column]}' is {values[row, column].item()} at step {failed + 1}, "
                f"on the images {images}. The last checkpoint is from before that. "
                "Try a lower train.learning_rate, or train.clip_norm."
            )
        terms = dict(zip(names, values.mean(0).tolist(), strict=True))
        rate = learning_rate(self.config.train, (step - 1) / self.config.train.steps)
        self.monitor.scalars(step, "optimizer", {GRADIENT_NORM: terms.pop(GRADIENT_NORM), "learning_rate": rate})
        self.monitor.scalars(step, "loss", {**terms, "total": sum(terms.values())})

    def _validate(self) -> None:
        learner, model, step = self.learner, self.learner.result_to_score(), self.learner.steps_done
        predictor = Predictor(model, self.config, learner.device)
        try:
            if self.validation:
                all_scores = score_model(predictor, self.validation)
                log.info("Validation at step %d:\n%s", step, summary_table(all_scores))
                for scores in all_scores:
                    self.monitor.scalars(step, scores.split, scores.metrics)
                score = all_scores[0].accuracy
                if score is not None and score > learner.best_score:
                    learner.best_score = score
                    if distributed.is_main():
                        self.run.save_weights(model.state_dict(), best=True)
            if distributed.is_main():
                records = self.validation[0].records if self.validation else self.stream.records
                images = [
                    load_image(r.image) for r in records[:: max(1, len(records) // _SAMPLE_PICTURES)][:_SAMPLE_PICTURES]
                ]
                self.monitor.pictures(step, list(map(draw_detections, images, predictor.predict(images))))
        except EdetError as error:  # a bad validation image must not end the training
            log.warning("Validation at step %d failed: %s", step, error)
        learner.model.train()


def _ignore_signals(_worker: int) -> None:
    """Schedulers signal every process of a job. Loader workers have to outlive that while the run is saved."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turns the first Ctrl-C or SIGTERM into a request to save and stop. A second Ctrl-C is not caught."""
    requested = threading.Event()

    def note(number: int, _frame: object) -> None:
        # torchrun repeats the terminal's signal to each rank, so only a lone process can tell a second one.
        if requested.is_set() and number == signal.SIGINT and distributed.world_size() == 1:
            raise KeyboardInterrupt
        requested.set()

    numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
