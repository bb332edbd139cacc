# The Pythons, compilers and tests that scripts/portability and .ci/packaging share. Source it.
# Pythons come from conda-forge, through micromamba, and stay in $toolchains for the next run.

toolchains=${ECORE_TOOLCHAINS:-${XDG_CACHE_HOME:-$HOME/.cache}/ecore-portability}
oldest_python=3.10
newest_python=3.15
oldest_numpy='numpy==1.26.*'
test_packages=(gymnasium hypothesis pytest scipy)

# These reach every extension and kernel, and open files that were saved on x86-64.
core_tests=(
  -m 'not heavy and not ray and not gpu'
  tests/backends/test_knn_backend.py
  tests/core/test_{as_on_macos,convert,runtime}.py
  tests/episodic/test_{dictionary,episodic_memory,episodic_novelty,random_projection}.py
  tests/episodic/test_graph_against_model.py
  tests/persistence/test_{resume,saved_files}.py
  tests/replay/test_{camera_frames,directory,frames,inputs,worked_examples}.py
  tests/trees
)
# Threads at exit and child processes depend most on the Python and the C++ runtime. These tests
# start so many Pythons that emulation would be too slow.
process_tests=(tests/core/test_exit.py tests/replay/test_collector_processes.py)
# These fill and reopen every kind of storage, so they run again with another size of page.
page_tests=(tests/persistence/test_saved_files.py tests/replay/test_worked_examples.py)

# This build is as like one for macOS as Linux allows: it also leaves out Linux's own system calls.
like_macos='clang++ -stdlib=libc++ -DECORE_WITHOUT_LINUX_CALLS'
like_macos_packages=(clang libc++-dev libc++abi-dev)

export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore OMP_NUM_THREADS=1
unset PYTHONPATH PYTHONDONTWRITEBYTECODE ECORE_BACKEND

install_system_packages() {
  local sudo=()
  dpkg -s "$@" >/dev/null 2>&1 && return
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >/dev/null
}

# conda_python PLATFORM VERSION: prints the folder of that Python, which it installs if need be.
conda_python() {
  local prefix=$toolchains/python-$2-$1
  if [ ! -e "$prefix/.complete" ]; then
    if ! command -v micromamba >/dev/null; then
      echo "Python $2 for $1 comes from conda-forge: install micromamba first" >&2
      return 1
    fi
    rm -rf "$prefix"
    CONDA_OVERRIDE_OSX=11.0 micromamba create --quiet --yes --prefix "$prefix" --platform "$1" \
      --override-channels --channel conda-forge "python=$2" >&2 || return
    touch "$prefix/.complete"
  fi
  echo "$prefix"
}

# use_compiler FILE LEVEL COMMAND: has setuptools compile and link with COMMAND, at that level of
# optimisation. It drops the flags that Python was built with, which suit only its own compiler.
use_compiler() {
  printf '#!/bin/sh\nexec %s "$@" -%s\n' "$3" "$2" >"$1"
  chmod +x "$1"
  export CC=$1 CXX=$1 LDSHARED="$1 -shared" LDCXXSHARED="$1 -shared" CFLAGS=-fwrapv CXXFLAGS=-fwrapv
}
