"""The training loop."""

import logging
import os
import sys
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
from edet.engine.stopping import StopRequests, ignore_signals
from edet.errors import EdetError, StoppedError
from edet.report.drawing import draw_detections
from edet.report.tables import summary_table
from edet.structures import Batch

log = logging.getLogger(__name__)

_SAMPLE_PICTURES = 4
_MOST_WORKERS = 8


class Loop:
    def __init__(self, run: Run, learner: Learner, stream: TrainingStream, validation: list[Split]) -> None:
        self.run, self.config, self.learner = run, run.config, learner
        self.stream, self.validation, self.stop = stream, validation, StopRequests()
        self.monitor = Monitor(run.folder / "tensorboard", learner.steps_done, self.config.train.steps)
        self.unread: list[dict[str, Tensor]] = []  # each step's values, kept on the device until logged

    def run_to_end(self) -> None:
        train, runtime, learner = self.config.train, self.config.runtime, self.learner
        evaluation_steps = {train.steps * (number + 1) // train.evaluations for number in range(train.evaluations)}
        with closing(self.monitor), logging_redirect_tqdm(), self.stop.listening(), self._batches() as steps:
            self._validate_if_due()
            for batches in steps:
                if isinstance(batches, EdetError):
                    raise batches
                # Dropout and the like: reseeding each step makes resuming exact with no generator to save.
                entropy = [self.config.seed, learner.steps_done, distributed.rank()]
                torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
                self.unread.append(learner.step(batches))
                self.monitor.advance()

                step = learner.steps_done
                learner.validation_due = step in evaluation_steps
                saving = step % runtime.checkpoint_every == 0 or step == train.steps or learner.validation_due
                saving |= self.stop.on_any_rank()
                if saving or step % runtime.log_every == 0:
                    self._check_and_log()
                if saving:
                    self._save()
                self._validate_if_due()

    def _save(self) -> None:
        """And stops, if that has been asked for."""
        if distributed.is_main():
            self.monitor.flush()  # a resumed run will not log these steps again
            self.run.save_checkpoint(self.learner.state_dict())
        if self.stop.on_any_rank():  # so no rank exits while the first is still writing
            raise self._stopped()

    def _stopped(self) -> StoppedError:
        step, steps = self.learner.steps_done, self.config.train.steps
        return StoppedError(f"Stopped and saved at step {step} of {steps}. Run the same command to resume.")

    def _validate_if_due(self) -> None:
        """It comes after a checkpoint, as it takes longer than a scheduler waits for a job to save."""
        if self.learner.validation_due:
            self._validate()
            self.learner.validation_due = False
            self._save()

    def _stop_if_asked(self) -> None:
        if self.stop.on_this_rank:
            raise self._stopped()

    @contextmanager
    def _batches(self) -> Iterator[Iterator[list[Batch] | EdetError]]:
        on_gpu, workers = self.learner.device.type == "cuda", self.config.runtime.workers
        if workers is None:
            # Under a scheduler, a job has only some of the machine's cores.
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            workers = min(_MOST_WORKERS, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))) if on_gpu else 0
        steps = range(self.learner.steps_done, self.config.train.steps)
        loader = DataLoader(
            self.stream,
            batch_size=None,
            sampler=steps,
            num_workers=workers,
            pin_memory=on_gpu,
            worker_init_fn=ignore_signals,
            # Python's default, a fork server, would run a script that has no main guard a second time.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        )
        batches = iter(loader)
        try:
            yield batches
        finally:
            if workers:  # a traceback would keep them alive, and Python would wait for them at its exit
                batches._shutdown_workers()  # type: ignore[attr-defined]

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
                all_scores = score_model(predictor, self.validation, after_image=self._stop_if_asked)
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
                self.monitor.pictures(step, list(map(draw_detections, images, predictor.predict(images), strict=True)))
        except StoppedError:
            raise
        except EdetError as error:  # a bad validation image must not end the training
            log.warning("Validation at step %d failed: %s", step, error)
        learner.model.train()
