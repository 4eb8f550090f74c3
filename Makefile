PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
export ORACLE_VENV ?= build/oracles
export HEAD_ORACLES ?= build/head-oracles

.PHONY: install oracles serve test quick lint conformance gpu

install: $(INSTALLED)

# An editable install. Python edits take effect at once; a change to the kernels rebuilds them.
$(INSTALLED): pyproject.toml constraints.txt kernels/CMakeLists.txt $(wildcard kernels/csrc/*)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

oracles: $(ORACLE_VENV)/.installed $(HEAD_ORACLES)/.installed

# Both tools need torch in order to build, and neither needs its CUDA kernels to pack a layer.
$(ORACLE_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(ORACLE_VENV)
	$(ORACLE_VENV)/bin/python -m pip install 'pip>=25.1'
	$(ORACLE_VENV)/bin/python -m pip install --group oracles-build
	BUILD_CUDA_EXT=0 $(ORACLE_VENV)/bin/python -m pip install --no-build-isolation --group oracles
	touch $@

# These run on the project's own torch and transformers, whatever versions they ask for.
$(HEAD_ORACLES)/.installed: $(ORACLE_VENV)/.installed
	$(ORACLE_VENV)/bin/python -m pip install --upgrade --no-deps --target $(HEAD_ORACLES) --group head-oracles
	touch $@

serve: $(INSTALLED)
	$(BIN)/specserve serve --config configs/smollm2.yaml $(ARGS)

# Torch gets one thread in each worker, because its idle ones spin.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

test: $(INSTALLED)
	$(PYTEST) $(ARGS)

quick: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(PYTEST) -m "not slow" $(ARGS)

# Compares a folder of published configs, tokenizers, chat templates, heads and tensor lists with transformers.
conformance: $(INSTALLED)
	$(BIN)/python -m tests.conformance "$(or $(FILES),$(error name a folder, as in make conformance FILES=FOLDER))"

# On a machine with an NVIDIA GPU.
gpu: $(INSTALLED)
	$(BIN)/specserve doctor
	SPECSERVE_TEST_GPU=1 $(BIN)/pytest tests/cuda
	$(BIN)/python -m specserve.bench.step_table $(addprefix configs/shapes/,llama-3.1-8b llama-3.2-1b llama-3.1-8b-eagle3) \
		--mixture configs/shapes/qwen3-30b-a3b

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
