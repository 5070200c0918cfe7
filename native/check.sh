#!/usr/bin/env bash
# Compiles the C with warnings as errors: for this machine, and for aarch64 if a cross compiler is installed.
set -euo pipefail
cd "$(dirname "$0")"

check() {
    printf '%s\n' "${@:2}" | xargs -P "$(nproc)" -n 1 "$1" -O2 -std=gnu11 -Wall -Wextra -Wshadow -Werror -c -o /dev/null
}

check "${CC:-cc}" ./*/*.c ./*.c
if command -v aarch64-linux-gnu-gcc >/dev/null; then
    check aarch64-linux-gnu-gcc ./*/*.c ./*.c
else
    echo "Skipped the aarch64 build: install gcc-aarch64-linux-gnu to check it."
fi
