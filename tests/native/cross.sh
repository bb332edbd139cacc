#!/usr/bin/env bash
# Checks the results, not the speed, of the KD-tree kernels that this x86-64 CPU may lack: AVX-512
# through SIMDe's emulation, and NEON under QEMU.
# Needs Debian's libsimde-dev, g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/../.."

out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
flags=(-std=c++17 -O2 -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi -pthread
  -Iecore/_native tests/native/kdtree_kernels.cpp)

g++ "${flags[@]}" -mavx2 -mfma -DEMULATE_AVX512 -o "$out/avx512"
printf 'AVX-512, emulated: '
"$out/avx512"

aarch64-linux-gnu-g++ "${flags[@]}" -static -o "$out/neon"
printf 'NEON, emulated: '
qemu-aarch64 "$out/neon"
