"""Runs the cases. Each side has a process of its own, for its peak memory, and they take turns."""

import argparse
import json
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import ours, peers
from benchmarks.workload import CASES, DEFAULT_CASES, FAMILIES, Work, Workload
from edet.cli import keep_freed_memory
from edet.engine.devices import choose_device, choose_dtype
from edet.report.tables import table

_WARM_UPS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description="Time edet and its fastest peer in turn.")
    parser.add_argument("--case", action="append", choices=CASES, help="may be repeated (default: all but small-*)")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--precision", default="auto", choices=("auto", "fp32", "bf16", "fp16"))
    parser.add_argument(
        "--size", nargs=2, type=int, metavar=("H", "W"), help="default: 608 800 for rcnn, else 384 1248"
    )
    parser.add_argument("--batch", type=int, help="default: 2 images to train, 1 to predict")
    parser.add_argument("--repeats", type=int, default=5, help="the median is reported")
    parser.add_argument("--json", action="store_true", help="print one JSON object, and nothing else, to stdout")
    args = parser.parse_args()
    if any(side <= 0 or side % 32 for side in args.size or ()) or min(args.repeats, args.batch or 1) < 1:
        parser.error("--size takes multiples of 32, and --batch and --repeats positive numbers")

    device = choose_device(args.device)
    dtype, results = choose_dtype(args.precision, device), {}
    print(f"{device}, {torch.get_num_threads()} threads, {dtype}", file=sys.stderr)
    for case in args.case or DEFAULT_CASES:
        family, task = case.split("-")
        _, size, step_images = FAMILIES[family]
        size, images = args.size or size, args.batch or (step_images if task == "train" else 1)
        results[case] = compare(
            Workload(family, task == "train", (size[0], size[1]), images, device, dtype), args.repeats
        )
        print(f"{case}: {results[case]['ratio']:.2f}×", file=sys.stderr)
    rows = [[case, *(f"{value:.2f}" for value in figures.values())] for case, figures in results.items()]
    print(json.dumps(results) if args.json else table(["case", *next(iter(results.values()))], rows))


def compare(load: Workload, repeats: int) -> dict[str, float]:
    """Seconds, their ratio, peak memory, and each side's matrix arithmetic with its share of the machine's rate.
    Of several peers, the fastest counts."""
    with ExitStack() as stack:
        spawn, rivals = multiprocessing.get_context("spawn"), peers.peers_of(load)
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in ("edet", *rivals)}
        turns, rate = [], 0.0
        for _ in range(_WARM_UPS + repeats):
            turns.append({name: pool.submit(_seconds, name, load).result() for name, pool in pools.items()})
            rate = max(rate, matrix_rate(load.device, load.dtype))  # at every turn, as a shared machine's speed drifts
        seconds = {name: statistics.median(turn[name] for turn in turns[_WARM_UPS:]) for name in pools}
        print(", ".join(f"{name} {value:.3f} s" for name, value in seconds.items()), file=sys.stderr)
        sides = {"edet": "edet", "peer": min(rivals, key=seconds.__getitem__)}
        figures = {side: seconds[name] for side, name in sides.items()}
        figures |= {"ratio": figures["peer"] / figures["edet"], "matrix_GFLOP/s": rate / 1e9}
        for side, name in sides.items():
            peak, operations = pools[name].submit(_peak_and_operations, name, load).result()
            figures |= {f"{side}_peak_GB": peak / 1e9, f"{side}_GFLOP": operations / 1e9}
            figures[f"{side}_matrix_share"] = operations / seconds[name] / rate
    return figures


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second in a large product, at best."""
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=device).to(dtype)
    return 2 * side**3 / min(_timed(lambda: matrix @ matrix, device) for _ in range(3))


@cache
def _work(side: str, load: Workload) -> Work:
    sys.stdout = sys.stderr  # which leaves stdout to --json
    keep_freed_memory()  # as edet's commands do, so the peer gets it too
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    if load.device.type == "cuda":
        torch.cuda.set_device(load.device)
    return ours.prepare(load) if side == "edet" else peers.prepare(side, load)


def _seconds(side: str, load: Workload) -> float:
    return _timed(_work(side, load), load.device)


def _timed(work: Work, device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def _peak_and_operations(side: str, load: Workload) -> tuple[int, int]:
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if load.device.type == "cuda" else resident
    fused = {torch.ops.mkldnn._convolution_pointwise: _fused_operations} if torch.backends.mkldnn.is_available() else {}
    with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False, custom_mapping=fused) as counter:
        _work(side, load)()
    return peak, counter.get_total_flops()


def _fused_operations(*arguments: Any, out_shape: torch.Size) -> int:
    """PyTorch's counter does not know this convolution. Tensors arrive as shapes, with the kernel's last in 4-D."""
    kernel = [shape for shape in arguments if isinstance(shape, torch.Size) and len(shape) == 4][-1]
    return 2 * out_shape.numel() * kernel.numel() // kernel[0]
