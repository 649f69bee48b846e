PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup demo quick test test-gpu lint matrix compatibility newest clients

setup: $(READY)

# uv, because pip can be held to an older torchvision than vLLM needs. Without the bytecode every start is slow.
$(READY): setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

quick: $(READY)
	$(BIN)/python -m pytest --quick $(ARGS)

# Two files at a time, each on one core: the models are too small to gain from a second thread.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile $(ARGS)

test-gpu: $(READY)
	$(BIN)/python -m pytest --gpu $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# In an environment of their own, since the package depends on none of these libraries.
clients: $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python build/clients
	$(BIN)/uv pip install --quiet --python build/clients/bin/python anthropic langchain-classic langchain-openai \
		litellm llama-index-core llama-index-llms-openai-like openai
	$(BIN)/python -m benchmarks.clients build/clients/bin/python

compatibility: $(READY)
	$(BIN)/python -m tools.compatibility

matrix: $(READY) $(if $(RELEASES),,compatibility)
	$(BIN)/python -m tools.matrix $(RELEASES)

newest: $(READY)
	$(BIN)/python -m tools.newest $(if $(RELEASE),--release=$(RELEASE)) $(if $(TESTED),--tested=$(TESTED)) \
		$(if $(DIFF),--diff) $(ARGS)
