#!/usr/bin/env bash
# Runs the tests on each stack named, or on all. It needs python3.11 to python3.14 on the PATH.
set -euo pipefail
source "$(dirname "$0")/copy.sh"
export CI=true

NEWEST="cupy-cuda12x>=14,<15"
OLDEST="cupy-cuda12x==13.6.0 nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12"

run() {
    local python packages leave_out=()
    work_in "$1"
    grep -vE '^(cupy|mypy|ruff|pandas-stubs)' requirements-dev.txt >stack.txt
    case $1 in
    3.11 | 3.13 | 3.14) python=$1 packages=$NEWEST ;;
    3.12)
        python=$1 packages="$OLDEST numpy==2.0.2"
        sed -i '/^numpy/d' stack.txt
        ;;
    colab)
        # Colab has a front end of its own, and JupyterLab 4 cannot show its old widgets.
        python=3.13 packages=$OLDEST leave_out=(-m "not browser")
        grep -E '^(pytest|distributed|setuptools|scipy|playwright|nbmake)' requirements-dev.txt |
            cat - tests/matrix/colab.txt >stack.txt
        ;;
    *) echo "The stacks are 3.11, 3.12, 3.13, 3.14 and colab." >&2 && return 2 ;;
    esac
    "python$python" -m venv .venv
    source .venv/bin/activate
    pip install --quiet --requirement stack.txt $packages
    pip freeze >before.txt
    pip install --quiet --editable .
    if pip freeze | grep -vxFf - before.txt; then
        echo "Installing memexplorer changed the packages above." >&2 && return 1
    fi
    grep -iE '^(cupy|ipython=|numpy)' before.txt
    # CuPy 13 looks for NVRTC on the library path.
    export LD_LIBRARY_PATH="$VIRTUAL_ENV/lib/python$python/site-packages/nvidia/cuda_nvrtc/lib"
    python -c "from memexplorer.core.recorder import COMPILED; assert COMPILED"
    pytest --quiet -rf --numprocesses 2 --dist loadgroup "${leave_out[@]}"
}

failed=()
for stack in ${@:-3.11 3.12 3.13 3.14 colab}; do
    echo "== $stack"
    run "$stack" &
    wait $! || failed+=("$stack")
done
[ ${#failed[@]} = 0 ] || { echo "Failed: ${failed[*]}" >&2 && exit 1; }
