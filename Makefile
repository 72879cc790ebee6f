PYTHON ?= python3
BIN := .venv/bin
# TORCH=2.13.0 asks for that release of PyTorch. Nothing else is ever pinned.
INSTALL = $(PYTHON) scripts/install.py $(if $(TORCH),--torch $(TORCH))
KERNELS := $(wildcard src/bertsmith/kernels/c/*.[ch] src/bertsmith/kernels/c/sets/*.h)
# They pass through each dependency, and need no real data.
OLDEST_TESTS ?= tests/cli/test_commands.py tests/conversion tests/data tests/files tests/nn tests/pretraining tests/runtime \
	tests/search/test_search.py tests/serve/test_app.py tests/test_stored.py tests/text tests/training/test_display.py
# What they assert depends on how well a model has learned.
TESTS ?= tests/checkpoint/test_sbert.py tests/cli tests/conversion tests/distillation tests/explain tests/finetuning \
	tests/inference tests/pretraining tests/report tests/search tests/serve/test_page.py tests/tasks \
	tests/test_library.py tests/test_public_api.py tests/test_tutorial.py tests/training/test_fair_score.py
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-steady test-install test-windows test-wheels test-oldest test-torch lint

demo: .venv/installed
	@$(BIN)/bertsmith demo
	@echo "(Run \`source $(BIN)/activate\` first, to put bertsmith on your PATH.)"

test: .venv/installed-dev
	$(PYTEST)

# For an x86 processor. With avx2, `auto` trains in the coarsest int8 and answers in int16.
test-steady: .venv/installed-dev
	BERTSMITH_KERNELS=avx2 $(PYTEST) --seed 1 $(TESTS)
	BERTSMITH_KERNELS=torch $(PYTEST) --seed 2 --auto-precision fp32 $(TESTS)
	$(PYTEST) --seed 3 --auto-precision bf16 $(TESTS)

test-install:
	$(PYTHON) .ci/check_install.py

# Windows' own Python and PyTorch, under Wine. It needs wine and micromamba. WINDOWS_TESTS= narrows it.
test-windows: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python scripts/wine.py -m pytest --numprocesses 2 --dist worksteal $(WINDOWS_TESTS)

# Cross-compiles each platform's wheel. It needs actionlint, for the workflow that builds the real ones.
test-wheels: .venv/installed-dev
	actionlint
	$(BIN)/pytest -m slow tests/test_build.py

# Each dependency at its floor, for which Python 3.11 has wheels. The tests' own tools are the newest that work with those.
test-oldest:
	$(PYTHON) -m venv --clear build/oldest
	$(PYTHON) .ci/floors.py > build/floors.txt
	build/oldest/bin/pip install --constraint build/floors.txt --editable '.[onnx,parquet,serve,tensorboard]' \
		bert-pytorch httpx2 hypothesis ipykernel openai pandas playwright pytest sentence-transformers seqeval
	build/oldest/bin/pytest $(OLDEST_TESTS)

# The kernels run on the threads of PyTorch, or call its private operators. This tests
# them on another release: make test-torch TORCH=2.16.0
test-torch:
	$(PYTHON) -m venv --clear build/torch
	build/torch/bin/pip install torch==$(TORCH) --editable '.[dev]'
	build/torch/bin/pytest tests/kernels tests/nn tests/inference tests/gpu

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(KERNELS) $(wildcard tests/kernels/c/* scripts/*.c)

.venv/installed: pyproject.toml $(KERNELS)
	@$(INSTALL)
	@touch $@

.venv/installed-dev: pyproject.toml $(KERNELS)
	@$(INSTALL) --extras dev
	@touch $@ .venv/installed
