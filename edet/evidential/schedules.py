"""Annealing."""


def linear_ramp(progress: float, start: float, end: float) -> float:
    """0 before `start`, 1 from `end` on, and linear between. With `start == end` it is a step."""
    if progress >= end:
        return 1.0
    return 0.0 if progress <= start else (progress - start) / (end - start)
