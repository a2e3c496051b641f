#!/usr/bin/env bash
# Usage: launch/null-gpu.sh COMMAND [ARGUMENT ...]
# Runs a command where 8 emulated H100s exist. See docs/null-gpu.md.
#   NULL_GPU_MODE=count       computes nothing, so that models of real size fit; the default is `compute`
#   NULL_GPU_PYTHON=PYTHON    uses that interpreter's environment, and leaves .venv alone
set -euo pipefail

export NULL_GPU_MODE=${NULL_GPU_MODE:-compute}
if [ $# = 0 ] || [[ $NULL_GPU_MODE != compute && $NULL_GPU_MODE != count ]]; then
  echo "Usage: [NULL_GPU_MODE=compute|count] [NULL_GPU_PYTHON=PYTHON] $0 COMMAND [ARGUMENT ...]" >&2
  exit 2
fi

if [ -n "${NULL_GPU_PYTHON:-}" ]; then
  root=$(cd "$(dirname "$0")/.." && pwd -P)
  PATH=$("$NULL_GPU_PYTHON" -I -c 'import os, sys; print(os.path.dirname(sys.executable))'):$PATH
else
  # shellcheck source=launch/environment.sh
  source "$(dirname "$0")/environment.sh"
fi
support=$root/tests/null_gpu
libraries=$("${NULL_GPU_PYTHON:-python}" -I "$support/build.py")

export PATH=$support/bin:$PATH
export PYTHONPATH=$support/site${PYTHONPATH:+:$PYTHONPATH}
export LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export TRITON_LIBCUDA_PATH=$libraries
# PyTorch finds NVIDIA's wheels by a path of its own, so only libraries that are loaded already can replace them.
for library in libnccl.so.2 libcublas.so.13 libcublasLt.so.13 libcudart.so.13 libcuda.so.1; do
  LD_PRELOAD=$libraries/$library${LD_PRELOAD:+:$LD_PRELOAD}
done
export LD_PRELOAD

export SGLANG_CACHE_DIR=${SGLANG_CACHE_DIR:-$libraries/kernels} # apart from what real GPUs have compiled
export FLASHINFER_USE_CUDA_NORM=1 # FlashInfer's default norm is in the CuTe DSL, whose runtime needs a real driver
export NVTE_PROJECT_BUILDING=1 # Transformer Engine, if it is installed, loads none of its own CUDA libraries
export TORCH_CUDNN_SDPA_DEPRIORITIZED=1 # there is no cuDNN, so attention goes to FlashAttention
if [ "$NULL_GPU_MODE" = compute ]; then
  export TORCHDYNAMO_DISABLE=1 # compiled code would be kernels that do nothing, where eager code computes
fi
exec "$@"
