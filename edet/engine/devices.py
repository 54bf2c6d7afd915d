"""Choosing the device and precision, and joining torchrun's process group."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from edet.config import Precision
from edet.errors import EdetError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_PATIENCE = timedelta(hours=1)  # ranks wait this long while the first one writes or scores


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (number and not number.isdigit()):
        raise EdetError(f"The device must be auto, cpu, cuda or cuda:N, not '{name}'.")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise EdetError(f"There is no cuda:{index}: PyTorch sees {torch.cuda.device_count()} GPUs here.")
    return torch.device("cuda", index)


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` is bf16 where the hardware has it, else fp16 on a GPU and fp32 on a CPU."""
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    reduced = dtype != torch.float32
    return torch.autocast(device.type, dtype if reduced else None, enabled=reduced)


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Joins the ranks that torchrun started, if it did and the caller has not joined them already."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    joining = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if joining:
        # Beside NCCL, gloo carries Python objects, which then need no GPU memory and no wait for a GPU.
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    yield
    # Not after an error: other ranks may be inside a collective, and torchrun ends them once this one exits.
    if joining:
        dist.destroy_process_group()
