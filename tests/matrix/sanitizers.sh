#!/usr/bin/env bash
# Runs the C recorder's tests under AddressSanitizer and UndefinedBehaviorSanitizer: with the
# interpreter's own frames, and with the public frame API that later Pythons get.
set -euo pipefail
source "$(dirname "$0")/copy.sh"

checks="-fsanitize=address,undefined -fno-sanitize-recover=all"
for frames in INTERNAL PUBLIC; do
    work_in "sanitized-$frames"
    CFLAGS="$checks -O1 -g -fno-wrapv -DMEMEXPLORER_${frames}_FRAMES" LDFLAGS=$checks \
        python setup.py --quiet build_ext --inplace
    nm -D memexplorer/core/_recorder.*.so | grep __asan_report >/dev/null
    # Python itself leaks at exit; tests/stress/test_references.py looks for leaks of ours.
    LD_PRELOAD="$(cc -print-file-name=libasan.so) $(cc -print-file-name=libstdc++.so)" \
        ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONMALLOC=malloc \
        python -m pytest --quiet --numprocesses 2 --timeout 900 \
        tests/test_host.py tests/test_cupy_pools.py tests/test_out_of_memory.py tests/test_rmm.py \
        tests/stress/test_{interrupts,threads,processes,references}.py
done
