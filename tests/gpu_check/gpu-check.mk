# `make gpu-payload` needs a network: it packs the corpora, and the packages that a GPU machine with JAX and CUDA lacks.
# `make gpu-check` needs none: it runs with that machine's own Python, and a second run adds the missing rows.
GPU_PYTHON ?= python3
GPU_PYTHON_VERSION ?= 3.12
GPU_CORPORA ?= ../shared/conformance
GPU_PAYLOAD ?= build/gpu-payload.tar.xz
GPU_OUTPUT ?= build/gpu-check

.PHONY: gpu-payload gpu-check
gpu-payload:
	$(GPU_PYTHON) -m tests.gpu_check.payload $(GPU_PAYLOAD) --corpora $(GPU_CORPORA) --python-version $(GPU_PYTHON_VERSION)

gpu-check:
	$(GPU_PYTHON) -m tests.gpu_check.check --payload $(GPU_PAYLOAD) --output $(GPU_OUTPUT) $(GPU_CHECK_FLAGS)
