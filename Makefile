# Each target installs what it needs into $(VENV). On a TPU, add JAX='jax[tpu]'.
PYTHON ?= python3
VENV ?= .venv
JAX ?= $(if $(shell command -v nvidia-smi),jax[cuda13],jax)
RUN = $(VENV)/bin/python

.PHONY: demo examples test test-all lint docs notebook benchmark compiled

demo: $(VENV)/has-examples
	$(RUN) examples/softmax_head.py

examples: demo
	$(RUN) examples/sigmoid_head.py
	$(RUN) examples/transformer.py
	$(RUN) examples/language_model.py
	$(RUN) examples/post_training.py

test: $(VENV)/has-test
	$(RUN) -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal $(ARGS)

test-all: export JAXACT_TEST_ALL = 1
test-all: test

lint: $(VENV)/has-lint
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy
	$(RUN) -m pyright --pythonpath $(RUN) tests/project/inferred_types.py

docs: $(VENV)/has-docs
	rm -rf build/pages && mkdir -p build/pages
	tar c README.md CHANGELOG.md docs examples/*.py benchmarks/colab.ipynb | tar x -C build/pages
	PATH="$(VENV)/bin:$$PATH" zensical build --clean --strict 2>build/log || ! cat build/log
	@! grep griffe: build/log # a fault in a docstring, which --strict lets pass

notebook: $(VENV)/has-notebook
	$(RUN) -m pytest benchmarks/test_notebook.py

benchmark: $(VENV)/has-benchmarks
	$(RUN) -m jaxact_benchmarks $(ARGS)

compiled: $(VENV)/has-compile
	$(RUN) -m jaxact_benchmarks.compiled $(ARGS)

$(VENV)/has-%: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --no-compile --editable '.[$*]' '$(JAX)'
	touch $@

$(RUN):
	$(PYTHON) -m venv $(VENV)
