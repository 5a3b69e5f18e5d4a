PYTHON ?= python3
CFG    ?= classification
ARGS   ?=

SIZE  := $(if $(GPUS),--gpus $(GPUS)) $(if $(NODES),--nodes $(NODES))
BIN   := .venv/bin
READY := .venv/.ready
# A machine with a GPU often has its own PyTorch and no network, so these targets install nothing.
AS_IS := PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON))

.DEFAULT_GOAL := help
.PHONY: help install train debug check eval predict test test-long test-all test-gpu test-versions test-slurm slurm lint bench bench-gpu

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-13s %s\n", $$1, $$2}' Makefile
	@echo '  Variables: CFG=my.yaml (or train.py) GPUS=4 NODES=2 ARGS="optim.lr=3e-5 --cpu"'

install: $(READY) ## Create .venv with the tested versions (the other targets do this when needed)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

train: $(READY) ## Train CFG on GPUS processes, or resume it
	$(BIN)/samestep train "$(CFG)" $(SIZE) $(ARGS)

debug: $(READY) ## Try CFG in one process, where breakpoint() works
	$(BIN)/samestep train "$(CFG)" $(SIZE) --debug $(ARGS)

check: $(READY) ## Check CFG for NODES x GPUS without training
	$(BIN)/samestep check "$(CFG)" $(SIZE) $(ARGS)

slurm: $(READY) ## Check CFG and print its sbatch script; ARGS=--submit submits it
	@$(BIN)/samestep slurm "$(CFG)" $(SIZE) $(ARGS)

eval: $(READY) ## Score data.eval
	$(BIN)/samestep eval "$(CFG)" $(SIZE) $(ARGS)

predict: $(READY) ## Write predictions for data.test
	$(BIN)/samestep predict "$(CFG)" $(SIZE) $(ARGS)

test: $(READY) ## Run the tests (no GPU needed)
	$(BIN)/python -m pytest --numprocesses 2

test-long: $(READY) ## Run the long sweeps, such as those over model families and GPU modes
	$(BIN)/python -m pytest --numprocesses 2 -m long

test-all: $(READY) ## Run all tests and sweeps, but for those that need root
	$(BIN)/python -m pytest --numprocesses 2 -m 'not slurm'

test-gpu: ## Run the GPU tests on this machine's own GPUs, with no network
	$(AS_IS) -m pytest --real-gpus --numprocesses auto --maxprocesses 6 --dist loadgroup -m 'real_shapes or not exhaustive' -rs tests/gpu

test-versions: ## Run the multi-rank, memory and stand-in tests on the oldest and on the newest dependencies
	PYTHON=$(PYTHON) .ci/versions oldest
	PYTHON=$(PYTHON) .ci/versions newest

test-slurm: $(READY) ## Test against a real SLURM and a real sshd on this machine (needs root and Debian)
	@# In namespaces of its own, so that no daemon, signal or mount outlasts or leaves the tests.
	unshare --pid --fork --kill-child --mount-proc --uts sh -c 'mount -t tmpfs none /run && $(BIN)/python -m pytest -m slurm; exit $$?'

bench: $(READY) ## Time samestep and its peers on DATA=folder; ARGS="--only lora" takes minutes
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python bench/speed.py "$(DATA)" $(ARGS)
	$(if $(ARGS),,$(BIN)/python bench/jobs.py "$(DATA)" && $(BIN)/python bench/commands.py "$(DATA)")

bench-gpu: ## Time samestep and the Trainer on one GPU, with no network and no data
	$(AS_IS) bench/gpu.py $(ARGS)

lint: $(READY) ## Check style, types, the direction of imports, and that built-in tasks use only public names
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/check_built_in_tasks.py
