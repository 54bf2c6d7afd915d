"""Under torchrun: `train_each.py OVERRIDES_JSON EXPERIMENT.yaml ...` trains each into a folder beside its file."""

import json
import sys
from pathlib import Path

import torch

import edet
from edet.engine.devices import process_group

with process_group(torch.device("cpu")):
    for path in map(Path, sys.argv[2:]):
        edet.train(path, json.loads(sys.argv[1]), path.with_suffix(""))
