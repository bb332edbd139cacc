#!/usr/bin/env bash
# Checks the results, not the speed, of the kernels that this x86-64 CPU may lack: the KD-tree's
# AVX-512 through SIMDe's emulation, and its NEON and the residual codec's under QEMU.
# Needs Debian's libsimde-dev, g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/../.."

out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
flags=(-std=c++17 -O2 -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi -pthread
  -Iecore/_native)

g++ "${flags[@]}" -mavx2 -mfma -DEMULATE_AVX512 tests/native/kdtree_kernels.cpp -o "$out/avx512"
printf 'AVX-512, emulated: '
"$out/avx512"

aarch64-linux-gnu-g++ "${flags[@]}" -static tests/native/kdtree_kernels.cpp -o "$out/neon"
printf 'NEON, emulated: '
qemu-aarch64 "$out/neon"

# Both CPUs must print the same digest of what they encoded and decoded.
g++ "${flags[@]}" tests/native/residuals_kernels.cpp -o "$out/residuals"
aarch64-linux-gnu-g++ "${flags[@]}" -static tests/native/residuals_kernels.cpp -o "$out/neon"
"$out/residuals" >"$out/expected"
printf 'NEON, emulated: '
qemu-aarch64 "$out/neon" | tee "$out/found"
cmp "$out/expected" "$out/found"
