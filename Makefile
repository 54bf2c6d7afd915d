PYTHON ?= python$(shell cat .python-version)
GPUS ?= 1
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4

ifeq ($(GPUS),1)
LAUNCH := $(BIN)/edet
else
LAUNCH := $(BIN)/torchrun --standalone --nproc-per-node=$(GPUS) -m edet
endif

.PHONY: help install demo train table test test-slow lint bench check-gpu

help:
	@echo 'make install   set up .venv with edet and its development tools'
	@echo 'make demo      train an open-set detector on generated shapes, and write its report'
	@echo 'make train EXP=eod_voc [GPUS=8] [OUT=RUN] [ARGS="key=value ..."]'
	@echo 'make table T=eod_1 [SEEDS=3] [SMALL=1] [DRY=1] [GPUS=8] [ARGS="key=value ..."]'
	@echo 'make test      run the quick tests'
	@echo 'make test-slow run the rest: ONNX, overfitting, kills, and most with several ranks'
	@echo 'make lint      run ruff and mypy'
	@echo 'make bench     time edet beside torchvision and transformers; takes ARGS'
	@echo 'make check-gpu the CUDA tests, the benchmark and a short training, with no network'

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/edet train demo
	$(BIN)/edet report runs/demo --out runs/demo/report.html

# set -f: a list such as data.train=[voc2007:trainval] is not a file pattern.
train: $(INSTALLED)
	$(if $(EXP),,$(error Name an experiment, as in `make train EXP=eod_voc`; `$(BIN)/edet list` shows them))
	set -f; $(BIN)/edet data download --for "$(EXP)" $(ARGS)
	set -f; exec $(LAUNCH) train "$(EXP)" $(ARGS) $(if $(OUT),--out "$(OUT)")

table: $(INSTALLED)
	$(if $(T),,$(error Name a table, as in `make table T=eod_1`: $(basename $(notdir $(wildcard tables/*.yaml)))))
	@set -f; exec $(LAUNCH) table "$(T)" $(ARGS) $(if $(SEEDS),--seeds "$(SEEDS)") \
		$(if $(filter-out 0,$(SMALL)),--small) $(if $(filter-out 0,$(DRY)),--dry)

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python scripts/benchmark.py $(ARGS)

check-gpu: $(INSTALLED)
	$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch sees no GPU here.")'
	$(BIN)/pytest -k cuda
	$(BIN)/python scripts/benchmark.py --device cuda --repeats 20
	$(BIN)/edet train demo runtime.device=cuda --out "$$(mktemp -d)/demo"
