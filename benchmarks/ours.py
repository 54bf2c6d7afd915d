"""edet's side: a shipped evidential experiment, through the objects that its commands use."""

import torch

from benchmarks.workload import LEARNING_RATE, Work, Workload
from edet.config import load_config
from edet.data.transforms import Sample, collate, object_slots
from edet.engine.devices import autocast
from edet.engine.learner import Learner

_EXPERIMENTS = {
    "rcnn": "eod_voc",
    "detr": "edetr_kitti",
    "deformable": "edetr_deformable_kitti",
    "rt": "edetr_rt_kitti",
}


def prepare(load: Workload) -> Work:
    overrides = [f"train.batch_size={load.images}", f"train.learning_rate={LEARNING_RATE}"]
    config = load_config(
        _EXPERIMENTS[load.family], overrides + ["model.backbone.frozen_stride=32"] * load.frozen_backbone
    )
    model = config.model.build(tuple(map(str, range(load.num_classes))))
    samples = [Sample(*image, seed=number) for number, image in enumerate(zip(*load.data(), strict=True))]
    batch = collate(samples, load.size, object_slots(len(samples[0].boxes)))
    if load.training:
        learner = Learner(model, config.train, load.device, load.dtype)
        learner.steps_done = config.train.steps * 9 // 10  # every annealed term is on by then
        return lambda: learner.step([batch])

    model.to(load.device, memory_format=torch.channels_last).eval().requires_grad_(False)  # type: ignore[call-overload]

    @torch.no_grad()
    def predict() -> object:
        with autocast(load.device, load.dtype):
            return model.predict(batch.to(load.device))

    return predict
