PYTHON ?= python3
DATA := $(or $(FCNKIT_TEST_DATA),../shared/data)
VOC ?= $(DATA)/voc-subset
UNLABELLED ?= $(DATA)/voc-unlabelled
SETS := "$(VOC)" "$(DATA)/road-scenes" "$(DATA)/tile-defects"
BIN := .venv/bin
COMPILER := .gpu_cache/compiler
KERNELS := fcnkit/runtime/engines/gpu
# The GPU check uses whichever GPU packages you installed, in .venv if there is one.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

.PHONY: demo test test-heavy lint models race race-frontier race-training race-runtime race-camera race-answers gpu-check gpu-dry-run kernels arm-check

demo: .venv/demo-ready
	$(BIN)/python -m fcnkit demo

test: lint
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

# The other networks, MNN, Ray, and C++: ONNXRUNTIME_ROOT holds ONNX Runtime's include/ and lib/.
test-heavy: .venv/dev-ready
	$(BIN)/python -m pip install --quiet "ray[data]" -e ".[mnn]"
	$(BIN)/python -m pip install --quiet --no-deps tritonclient
	$(BIN)/pytest -m heavy

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The trained models that the races and docs/performance.md use.
models: trained/dinov2.pt trained/mobilenetv3.pt trained/fcn8s.pt trained/fcn32s.pt

trained/dinov2.pt trained/mobilenetv3.pt: | .venv/demo-ready
	$(BIN)/fcnkit train "$(VOC)" -o $@ --backbone $(basename $(@F))

trained/fcn8s.pt: | .venv/demo-ready
	$(BIN)/fcnkit train "$(VOC)" -o $@ --backbone resnet18

trained/fcn32s.pt: | .venv/demo-ready
	$(BIN)/fcnkit train "$(VOC)" -o $@ --backbone resnet18 --model fcn32s --upsample learned \
		--epochs 5 --batch-size 36 --crop 320x480 --optimizer sgd --lr 0.01 --weight-decay 0.001 --no-augment

# The races time large images at their full size.
trained/fcn8s.onnx: trained/fcn8s.pt
	$(BIN)/fcnkit export $< --scale pixel

race: models .venv/race-ready
	$(BIN)/python -m benchmarks.race_cpu "$(VOC)"
	$(BIN)/python -m benchmarks.race_models "$(VOC)/JPEGImages"
	$(BIN)/python -m benchmarks.race_predict "$(VOC)/JPEGImages"
	$(BIN)/python -m benchmarks.race_imports "$(DATA)/road-scenes"

# The first run also trains and tunes every entrant, which takes hours on a CPU.
race-frontier: .venv/dev-ready .venv/race-ready
	$(BIN)/python -m benchmarks.frontier.ours $(SETS)
	$(BIN)/python -m benchmarks.frontier.ours "$(VOC)" --unlabelled "$(UNLABELLED)"
	$(BIN)/python -m benchmarks.frontier $(SETS) --plot docs/frontier.png

race-training: .venv/dev-ready
	$(BIN)/python -m benchmarks.race_train "$(VOC)"
	$(BIN)/python -m benchmarks.model_table $(SETS)
	$(BIN)/python -m benchmarks.model_table "$(VOC)" --unlabelled "$(UNLABELLED)" --seeds 1 \
		--backbones dinov2 mobilenetv3
	$(BIN)/python -m benchmarks.cracks

race-runtime: trained/fcn8s.onnx .venv/dev-ready
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.large_images "$(UNLABELLED)"

race-camera: trained/fcn8s.onnx .venv/dev-ready
	$(BIN)/python -m benchmarks.race_camera $< "$(VOC)"

race-answers: trained/fcn8s.onnx .venv/dev-ready
	$(BIN)/python -m benchmarks.regions $< "$(VOC)/JPEGImages"
	$(BIN)/python -m benchmarks.geotiff $< "$(firstword $(wildcard $(VOC)/JPEGImages/*.jpg))"
	$(BIN)/python -m benchmarks.suggest ranking "$(VOC)" --model $<
	$(BIN)/python -m benchmarks.suggest choice "$(VOC)"

gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu_check

# The cuda engine over stub libraries. Its downloads stay in .gpu_cache/.
gpu-dry-run: .venv/dev-ready
	$(BIN)/python -m checks.gpu_dry_run

# After a change to kernel_source.py. CUDA 12.6's compiler writes PTX that JetPack 6 can load.
kernels:
	$(PYTHON) -m venv $(COMPILER)
	$(COMPILER)/bin/pip install --quiet "numba-cuda[cu12]==0.30.*" "cuda-toolkit==12.6.*"
	$(COMPILER)/bin/python $(KERNELS)/kernel_source.py
	$(COMPILER)/lib/*/site-packages/nvidia/cuda_nvcc/bin/ptxas -arch sm_87 -o /dev/null $(KERNELS)/kernels.ptx

# The wheel on aarch64, under QEMU. Its downloads stay in .arm_cache/.
arm-check:
	$(PYTHON) checks/arm.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[train,cpu]"
	touch $@

.venv/dev-ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@ .venv/demo-ready

.venv/race-ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[train,cpu,openvino,mnn]" nncf
	touch $@
