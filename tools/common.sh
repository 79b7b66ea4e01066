# shellcheck shell=bash
# shellcheck disable=SC2034 # the variables are for the scripts that source this
# Sourced by the scripts: where things live, and how to get them.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/voltaic
cuda_prefix=$cache/cuda-12.9
cuda_packages=(cuda-version=12.9 cuda-nvcc cuda-cudart-dev cuda-cudart-static cuda-cuobjdump cuda-nvdisasm)
# CUDA 12.9 rejects GCC 15 and glibc 2.41's headers. Old headers also suit whichever glibc is linked.
cuda_packages+=(gxx_linux-64=14 sysroot_linux-64=2.28)
cublas_prefix=$cache/cublas-12.9 # kernels/cuda/blas.cu looks here
conda_options=(--yes --quiet --override-channels --channel conda-forge)

say() {
    printf '%s\n' "$@" >&2
}

# Arguments are PROBE=PACKAGE, where PROBE is a program or a pkg-config module that the package brings.
need() {
    local pair probe lacking=()
    for pair; do
        probe=${pair%=*}
        command -v "$probe" >/dev/null || pkg-config --exists "$probe" 2>/dev/null || lacking+=("${pair#*=}")
    done
    ((${#lacking[@]} == 0)) || apt_install "${lacking[@]}"
}

apt_install() {
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    ((EUID == 0)) || apt=(sudo "${apt[@]}")
    say "Installing $*"
    # An update also fails for some unrelated repository, so the install alone decides.
    if command -v apt-get >/dev/null; then
        "${apt[@]}" update >&2 || true
        "${apt[@]}" install --yes --no-install-recommends "$@" >&2 && return
    fi
    say "Install these Debian packages, or your system's equivalents, and try again: $*"
    return 1
}

# conda_create PREFIX ARGUMENT...: fails without a word if there is no conda client.
conda_create() {
    local prefix=$1 client
    shift
    for client in micromamba mamba conda; do
        command -v "$client" >/dev/null || continue
        say "Getting $* from conda-forge into $prefix"
        rm -rf "$prefix" # what an interrupted install left
        "$client" create "${conda_options[@]}" --prefix "$prefix" "$@" >&2
        return
    done
    return 1
}

# python_env NAME REQUIREMENTS...: a virtual environment at $cache/NAME, made again when those files change.
python_env() {
    local prefix=$cache/$1
    shift
    [[ -x $prefix/bin/python ]] && cat "$@" | cmp -s - "$prefix/installed.txt" && return
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv || return
    say "Installing Python packages into $prefix"
    python3 -m venv --clear "$prefix" >&2 &&
        "$prefix/bin/python" -m pip install --quiet "${@/#/--requirement=}" >&2 &&
        cat "$@" >"$prefix/installed.txt"
}
