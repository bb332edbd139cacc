#!/usr/bin/env bash
# Fuzzes the residual codec with libFuzzer, under AddressSanitizer and UBSan. Without arguments it
# makes a short seeded run. Arguments replace that: -max_total_time=600, say.
# Needs Debian's clang and libclang-rt-dev. An input that fails is kept in build/.
set -euo pipefail
cd "$(dirname "$0")/../.."

out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
mkdir -p build "$out/inputs"
flags=(-std=c++17 -O1 -g1 -Wall -Wextra -fno-sanitize-recover=all -pthread -Iecore/_native)
clang++ "${flags[@]}" -fsanitize=address,undefined tests/native/residuals_kernels.cpp -o "$out/seed"
clang++ "${flags[@]}" -fsanitize=fuzzer,address,undefined tests/native/residuals_fuzz.cpp \
  -o "$out/fuzz"

[ $# -gt 0 ] || set -- -seed=1 -runs=10000
# Older runtimes cannot cope with the address randomisation of newer kernels.
setarch -R "$out/seed" "$out/inputs"
setarch -R "$out/fuzz" -verbosity=0 -print_final_stats=1 -artifact_prefix=build/ "$@" "$out/inputs"
