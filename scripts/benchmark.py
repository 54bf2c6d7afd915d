"""Times edet and its peers in turn. See docs/performance.md."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # benchmarks/ is not installed with edet

if __name__ == "__main__":
    from benchmarks.timing import main

    main()
