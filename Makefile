UV := $(shell command -v uv >/dev/null && uv --version >/dev/null 2>&1 && echo uv || echo .tools/bin/uv)
# uv finds or downloads Python 3.12, but overlooks one that pyenv has installed and not activated.
PYTHON ?= $(firstword $(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.12*/bin/python3.12) 3.12)
BIN := .venv/bin

.PHONY: setup demo test lint

setup: .venv/.installed

demo: setup
	$(BIN)/lockstep train

# Much of the time goes into imports on one core, so two files run at once, the end-to-end one first.
# The tests start hundreds of processes, which would each compile the source where Python may not cache it.
test: setup
	$(BIN)/python -m compileall -q launch rl rollout trainer tests
	$(BIN)/python -m pytest -n 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml constraints.txt | $(filter .tools/%,$(UV))
	$(UV) venv --allow-existing --python $(PYTHON) .venv
	$(UV) pip install --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	touch $@

.tools/bin/uv:
	python3 -m pip install --quiet --target .tools uv || \
		curl -LsSf https://astral.sh/uv/install.sh | env UV_UNMANAGED_INSTALL=.tools/bin sh
