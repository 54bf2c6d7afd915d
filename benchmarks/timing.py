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
from importlib import import_module

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workload import CASES, Work, Workload
from edet.cli import keep_freed_memory
from edet.engine.devices import choose_device, choose_dtype
from edet.report.tables import table

_SIDES = {"edet": "benchmarks.ours", "peer": "benchmarks.peers"}
_WARM_UPS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description="Time edet and its fastest peer in turn.")
    parser.add_argument("--case", action="append", choices=CASES, help="may be repeated (default: all)")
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
    for case in args.case or CASES:
        family, task = case.split("-")
        size = args.size or ((608, 800) if family == "rcnn" else (384, 1248))
        images = args.batch or (2 if task == "train" else 1)
        results[case] = compare(
            Workload(family, task == "train", (size[0], size[1]), images, device, dtype), args.repeats
        )
        print(f"{case}: {results[case]['ratio']:.2f}×", file=sys.stderr)
    rows = [[case, *(f"{value:.2f}" for value in figures.values())] for case, figures in results.items()]
    print(json.dumps(results) if args.json else table(["case", *next(iter(results.values()))], rows))


def compare(load: Workload, repeats: int) -> dict[str, float]:
    """Seconds, their ratio, peak memory, and each side's matrix arithmetic with its share of the machine's rate."""
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {side: stack.enter_context(ProcessPoolExecutor(1, spawn)) for side in _SIDES}
        turns, rate = [], 0.0
        for _ in range(_WARM_UPS + repeats):
            turns.append({side: pool.submit(_seconds, side, load).result() for side, pool in pools.items()})
            rate = max(rate, matrix_rate(load.device, load.dtype))  # at every turn, as a shared machine's speed drifts
        seconds = {side: statistics.median(turn[side] for turn in turns[_WARM_UPS:]) for side in _SIDES}
        figures = {**seconds, "ratio": seconds["peer"] / seconds["edet"], "matrix_GFLOP/s": rate / 1e9}
        for side, pool in pools.items():
            peak, operations = pool.submit(_peak_and_operations, side, load).result()
            figures |= {f"{side}_peak_GB": peak / 1e9, f"{side}_GFLOP": operations / 1e9}
            figures[f"{side}_matrix_share"] = operations / seconds[side] / rate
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
    return import_module(_SIDES[side]).prepare(load)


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
    with FlopCounterMode(display=False) as counter:
        _work(side, load)()
    return peak, counter.get_total_flops()
