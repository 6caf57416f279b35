PYTHON ?= python3
VOC ?= $(or $(FCNKIT_TEST_DATA),../shared/data)/voc-subset
BIN := .venv/bin
# The GPU check uses whichever GPU packages you installed, in .venv if there is one.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

.PHONY: demo test lint models tuned race gpu-check

demo: .venv/demo-ready
	$(BIN)/python -m fcnkit demo

test: lint
	$(BIN)/pytest

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The trained models that the races and docs/performance.md use.
models: trained/fcn8s.pt trained/fcn32s.pt

trained/fcn8s.pt: | .venv/demo-ready
	$(BIN)/fcnkit train "$(VOC)" -o $@

trained/fcn32s.pt: | .venv/demo-ready
	$(BIN)/fcnkit train "$(VOC)" -o $@ --model fcn32s --upsample learned --epochs 5 \
		--batch-size 36 --crop 320x480 --optimizer sgd --lr 0.01 --weight-decay 0.001 --no-augment

tuned: trained/fcn8s.tuned.onnx

trained/fcn8s.tuned.onnx: trained/fcn8s.pt
	$(BIN)/fcnkit tune $< "$(VOC)" --max-drop 1 --minutes 30

race: models .venv/race-ready
	$(BIN)/python -m benchmarks.race_cpu "$(VOC)"
	$(BIN)/python -m benchmarks.race_models "$(VOC)/JPEGImages"
	$(BIN)/python -m benchmarks.race_predict "$(VOC)/JPEGImages"

gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu_check

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[train,cpu]"
	touch $@

.venv/dev-ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@ .venv/demo-ready

.venv/race-ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[train,cpu]" openvino nncf
	touch $@
