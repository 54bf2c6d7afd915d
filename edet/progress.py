"""Progress bars that suit terminals, log files and several ranks."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from edet import distributed


def progress_bar(items: Iterable[Any] | None = None, **options: Any) -> tqdm[Any]:
    """Only the first rank shows it, and a log file gets a line every half minute."""
    interval = 0.2 if sys.stderr.isatty() else 30
    # A bar that is wiped at its end would leave only noise in a log, unless the work is long.
    delay = 0 if options.get("leave", True) else interval
    options |= {"iterable": items, "mininterval": interval, "maxinterval": 2 * interval, "delay": delay}
    return tqdm(disable=not distributed.is_main(), dynamic_ncols=True, **options)
