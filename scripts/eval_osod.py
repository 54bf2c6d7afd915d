"""Scores an open-set detector, and prints the EOD paper's Tables 1 and 2 beside the published rows."""

import importlib.util
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    # `make` installs into .venv without activating it, and a plain `python` should work after that.
    environment = Path(__file__).resolve().parents[1] / ".venv"
    if importlib.util.find_spec("edet") is None:
        if not environment.exists() or Path(sys.prefix).resolve() == environment.resolve():
            sys.exit("edet is not installed. Run `make install` first.")
        python = str(environment / "bin" / "python")
        os.execv(python, [python, *sys.argv])

    from edet.cli import eval_osod

    sys.exit(eval_osod())
