BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal
SIX := create,beef,dsgd,pshd,fecam,pass
MODULES := $(sort $(shell find harness methods protocols -type f -not -path '*/__pycache__/*'))

.PHONY: demo test learning lint install wheels gpu-check reproduce rehearsal

demo: install
	$(BIN)/cilbench run --methods $(SIX) --protocol digits_b0_inc2 --out results/demo

test: install
	$(PYTEST) -m "not learning"

learning: install
	$(PYTEST) -m learning

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p cilbench

# A strict editable install links each file, which mypy needs, so it is redone when the list of files changes.
INSTALLED := .venv/installed-$(firstword $(shell echo $(MODULES) | cksum))
install: $(INSTALLED)
$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(or $(PYTHON),python$(shell cat .python-version)) -m venv .venv
	$(BIN)/pip install --quiet -e ".[dev]" --config-settings editable_mode=strict
	rm -f .venv/installed-*
	touch $@

# The targets below run the tree as it is, with the machine's own Python and PyTorch and no network: see docs/performance.md.
PYTHON_HERE := $(or $(PYTHON),python3)
TARGET_PYTHON ?= 3.12
wheels:
	$(PYTHON_HERE) -m pip download --quiet --dest wheels --only-binary=:all: --python-version $(TARGET_PYTHON) \
		--platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 \
		pydantic click tabulate tomli-w platformdirs

TREE := build/offline
WHEELS := $(wildcard wheels/*.whl)
OFFLINE := PYTHONPATH=$(CURDIR)/$(TREE) PYTHONUNBUFFERED=1 MLFLOW_TRACKING_URI=none $(PYTHON_HERE)
# Git does not know the copy, so its commit is noted as pip would note it, unless the source differs from that commit.
COMMIT = $(shell { git ls-files --error-unmatch $(MODULES) && git diff --quiet HEAD -- harness methods protocols; } \
	>/dev/null 2>&1 && git rev-parse HEAD)
$(TREE): $(MODULES) $(WHEELS)
	rm -rf $@ && mkdir -p $@/cilbench-0.0.dist-info
	for wheel in $(WHEELS); do $(PYTHON_HERE) -m zipfile -e $$wheel $@; done
	cp -R harness $@/cilbench && cp -R methods protocols $@/cilbench/
	sed -n 's/^name = "\(.*\)"/Name: \1/p; s/^version = "\(.*\)"/Version: \1/p' pyproject.toml \
		| head -2 > $@/cilbench-0.0.dist-info/METADATA
	$(if $(COMMIT),echo '{"vcs_info": {"commit_id": "$(COMMIT)"}}' > $@/cilbench-0.0.dist-info/direct_url.json)

DEVICE ?= cuda
gpu-check: $(TREE)
	$(OFFLINE) -c "import torch; torch.zeros(1, device='$(DEVICE)')"
	$(OFFLINE) benchmarks/parts.py --device $(DEVICE) $(if $(SHORT),--short)
	$(OFFLINE) benchmarks/gpu_epochs.py --device $(DEVICE) $(if $(SHORT),--short)
	$(OFFLINE) benchmarks/gpu_feed.py --device $(DEVICE) $(if $(SHORT),--short)
	OMP_NUM_THREADS=1 $(OFFLINE) -m pytest tests/test_accelerators.py tests/test_augment.py tests/test_capture.py \
		-m on_$(DEVICE) $(if $(SHORT),-k "replay or augment") --numprocesses auto --maxprocesses 8 --dist worksteal --durations 5

reproduce: $(TREE)
	$(OFFLINE) benchmarks/reproduce.py $(if $(CIFAR),--cifar $(CIFAR)) $(if $(CUB),--cub $(CUB)) \
		$(if $(ROWS),--rows $(ROWS)) $(if $(MINUTES),--minutes $(MINUTES)) $(OPTIONS)

rehearsal: install
	$(BIN)/python benchmarks/rehearse.py
