PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup demo test test-gpu lint matrix compatibility

setup: $(READY)

# uv, because pip can be held to an older torchvision than vLLM needs. Without the bytecode every start is slow.
$(READY): setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python -m pytest $(ARGS)

test-gpu: $(READY)
	$(BIN)/python -m pytest --gpu $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

compatibility: $(READY)
	$(BIN)/python -m tools.compatibility

matrix: $(READY) $(if $(RELEASES),,compatibility)
	$(BIN)/python -m tools.matrix $(RELEASES)
