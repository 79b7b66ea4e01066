# shellcheck shell=bash
# Sourced by the scripts: where things live, and how to get them.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/voltaic
cuda_prefix=$cache/cuda-12.9
cuda_packages=(cuda-version=12.9 cuda-nvcc cuda-cudart-dev cuda-cudart-static cuda-cuobjdump cuda-nvdisasm)
conda_options=(--yes --quiet --override-channels --channel conda-forge)

say() {
    printf '%s\n' "$@" >&2
}
