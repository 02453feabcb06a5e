# Each target installs what it needs into $(VENV). Extra arguments go in ARGS: make test ARGS="-k matmul".
VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin
LOWEST ?= $(VENV)-lowest

.PHONY: run test test-slow test-lowest test-windows bench bench-tools docs lint everything

run: $(VENV)/.base
	$(BIN)/wholestep train cnn $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/pytest -n 2 -m slow $(ARGS)

# These run in a Windows Python under Wine. tests/windows/install.sh lists the programs that it needs.
WINDOWS_TESTS := tests/operations/test_table.py tests/track tests/base tests/cli/train/test_endings.py \
	tests/train/test_checkpoints.py
test-windows: $(VENV)/.dev $(VENV)/wine/.installed
	WHOLESTEP_TEST_WINE=$(VENV)/wine/python $(BIN)/pytest -n 2 tests/windows
	$(VENV)/wine/python -m pytest -n 2 $(WINDOWS_TESTS) $(ARGS) </dev/null

$(VENV)/wine/.installed: pyproject.toml tests/windows/install.sh | $(BIN)/python
	bash tests/windows/install.sh $(@D) $(BIN)/python
	@touch $@

# The quick tests, with each package at its lower bound in pyproject.toml. PyTorch is left out, so its tests skip.
test-lowest: $(LOWEST)/.lowest
	env -u CI $(LOWEST)/bin/pytest -n 2 $(ARGS)

bench: $(VENV)/.peers
	$(BIN)/python -m benchmarks $(ARGS)

bench-tools: $(VENV)/.everything
	$(BIN)/python -m benchmarks -s tools $(ARGS)

# Any warning, such as a broken link, fails the build. Open build/docs/index.html.
docs: $(VENV)/.docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . build/docs

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every extra, so that no test skips for want of a package. mpich supplies the MPI library and mpiexec.
everything: $(VENV)/.everything

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp file records each set of packages, which is installed again when pyproject.toml changes.
# pip writes bytecode for every package but an editable one.
$(VENV)/.base: PACKAGES := -e .
$(VENV)/.dev: PACKAGES := -e ".[dev,pictures,plot]"
$(VENV)/.docs: PACKAGES := -e ".[docs]"
$(VENV)/.peers: PACKAGES := -e ".[peers]" transformers
$(VENV)/.everything: PACKAGES := -e ".[dev,pictures,plot,peers,cuda,webgpu,mpi]" mpich expecttest transformers
# The tests and benchmarks use timm for its models alone, and torchvision would replace the pinned PyTorch.
$(VENV)/.peers $(VENV)/.everything: BARE := timm

$(addprefix $(VENV)/.,base dev docs peers everything): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check $(PACKAGES)
	$(if $(BARE),$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps $(BARE))
	$(BIN)/python -m compileall -q src
	@touch $@

# uv finds the oldest release that each bound allows. The tools of the tests have no bounds, and stay recent.
$(LOWEST)/.lowest: EXTRAS := pictures,plot,onnx,cuda12,webgpu
$(LOWEST)/.lowest: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet --disable-pip-version-check uv
	$(LOWEST)/bin/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct --no-deps --extra $(EXTRAS) $< > $(LOWEST)/pins.txt
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --constraints $(LOWEST)/pins.txt -e ".[dev,$(EXTRAS)]" onnxruntime
	@touch $@
