"""Everything that an optimiser step changes, and the step itself."""

import copy
import math
from contextlib import nullcontext
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from edet import distributed
from edet.config import TrainConfig
from edet.engine.devices import autocast
from edet.evidential import linear_ramp
from edet.models.detector import Detector
from edet.structures import Batch

GRADIENT_NORM = "gradient_norm"
_EMA_RAMP = 0.05  # of the run; the average forgets the initial weights quickly at first


def learning_rate(config: TrainConfig, progress: float) -> float:
    warmth = 0.001 + 0.999 * linear_ramp(progress, 0, config.warmup)
    return config.learning_rate * warmth * 0.1 ** sum(progress >= drop for drop in config.drops)


class _Loss(nn.Module):
    """DDP hooks `forward`, and detectors have none."""

    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        return self.model.loss(batch, progress)


class Learner:
    def __init__(self, model: Detector, config: TrainConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.config, self.device, self.dtype = config, device, dtype
        self.model = model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer, self.rate_shares = _optimizer(model, config)
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        self.loss: nn.Module = _Loss(model)
        if distributed.world_size() > 1:
            # This also copies the first rank's weights and buffers (frozen norms among them), which it alone loaded.
            self.loss = DistributedDataParallel(self.loss)
        self.average = None if config.ema_decay is None else copy.deepcopy(model).requires_grad_(False)
        self.steps_done = 0
        self.best_score = -math.inf
        self.validation_due = False  # at this step

    @property
    def result(self) -> Detector:
        """The model to evaluate and keep."""
        return self.average or self.model

    def result_to_score(self) -> Detector:
        """`result` in eval mode, and the same on all ranks: live batch norms keep each rank's own statistics."""
        for buffer in self.result.buffers():
            distributed.copy_from_main(buffer)
        return self.result.eval()

    def step(self, batches: list[Batch]) -> dict[str, Tensor]:
        """One optimiser step on this rank's share of a global batch.

        Returns the loss terms and the gradient norm, still on the device. Summed over ranks, they are the
        global batch's.
        """
        progress = self.steps_done / self.config.steps
        values: dict[str, Tensor] = {}
        for batch in batches:
            share = len(batch) / self.config.batch_size
            accumulating = isinstance(self.loss, DistributedDataParallel) and batch is not batches[-1]
            with self.loss.no_sync() if accumulating else nullcontext():  # type: ignore[operator]
                with autocast(self.device, self.dtype):
                    terms = self.loss(batch.to(self.device), progress)
                # DDP averages over ranks, where the shares have to add up.
                total = torch.stack(list(terms.values())).sum()
                self.scaler.scale(total * (share * distributed.world_size())).backward()
            values = {name: values.get(name, 0) + term.detach() * share for name, term in terms.items()}

        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        if self.config.clip_norm is not None:
            nn.utils.clip_grads_with_norm_(self.parameters, self.config.clip_norm, norm)
        for group, rate_share in zip(self.optimizer.param_groups, self.rate_shares, strict=True):
            group["lr"] = rate_share * learning_rate(self.config, progress)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.model.finish_step()
        self.steps_done += 1
        self._update_average()
        if self.scaler.is_enabled():  # an overflow is routine in fp16, and the scaler has skipped that step
            norm = norm.nan_to_num(0, 0)
        return {**values, GRADIENT_NORM: norm / distributed.world_size()}

    @torch.no_grad()
    def _update_average(self) -> None:
        if self.average is None or self.config.ema_decay is None:
            return
        decay = self.config.ema_decay * (1 - math.exp(-self.steps_done / (_EMA_RAMP * self.config.steps)))
        parameters, buffers = list(self.average.parameters()), list(self.average.buffers())
        torch._foreach_lerp_([*parameters], list(self.model.parameters()), 1 - decay)
        torch._foreach_copy_(buffers, list(self.model.buffers()))
        # On CUDA the lerp leaves versions as they were, and kernels that were kept for scoring would seem current.
        torch.autograd.graph.increment_version([*parameters, *buffers])

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps_done": self.steps_done,
            "best_score": self.best_score,
            "validation_due": self.validation_due,
            "model": self.model.state_dict(),
            "average": self.average and self.average.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done, self.best_score = state["steps_done"], state["best_score"]
        self.validation_due = state.get("validation_due", False)  # checkpoints up to 0.3 came after validating
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.average is not None:
            self.average.load_state_dict(state["average"])
        if state["scaler"]:  # empty unless the run was in fp16
            self.scaler.load_state_dict(state["scaler"])


def _optimizer(model: Detector, config: TrainConfig) -> tuple[torch.optim.Optimizer, list[float]]:
    """With each group's share of the learning rate. Weight decay spares norms alone, as in detectron2."""
    norms = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm)
    spared = {p for module in model.modules() if isinstance(module, norms) for p in module.parameters(recurse=False)}
    trainable = {p: model.learning_rate_share(name) for name, p in model.named_parameters() if p.requires_grad}
    kinds = list(product(sorted(set(trainable.values())), (False, True)))
    groups = [
        {
            "params": [p for p in trainable if (trainable[p], p in spared) == (share, is_norm)],
            "weight_decay": 0.0 if is_norm else config.weight_decay,
        }
        for share, is_norm in kinds
    ]
    shares = [share for share, _ in kinds]
    if config.optimizer == "adamw":
        return torch.optim.AdamW(groups, config.learning_rate, betas=(config.momentum, 0.999), fused=True), shares
    optimizer = torch.optim.SGD(groups, config.learning_rate, momentum=config.momentum, fused=True)
    if config.momentum:
        # Fused SGD leaves these uninitialised if the fp16 scaler skips the very first step.
        for parameter in trainable:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer, shares
