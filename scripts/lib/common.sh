# shellcheck shell=bash
# What the scripts share: folders, messages and the build. It is sourced, and never changes the
# working directory, because a user's relative paths must keep their meaning.

set -euo pipefail

root=$(CDPATH='' cd -P -- "$(dirname -- "${BASH_SOURCE[0]}")/../.." && pwd)
build=$(realpath -m -- "${CONCLAVE_BUILD:-$root/build}")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/conclave

# shellcheck source=scripts/lib/install.sh
source "$root/scripts/lib/install.sh"

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
  say "$@"
  exit 1
}

# A script's usage is the comment that follows its first line.
usage() { sed -n '2,/^$/s/^# \?//p' "$0"; }

# Answers --help, before anything is installed or built.
handle_help() {
  if [[ ${1-} == -h || ${1-} == --help ]]; then
    usage
    exit 0
  fi
}

refuse_argument() {
  say "unexpected argument: ${1@Q}"
  usage >&2
  exit 2
}

# In bytes. /proc/meminfo describes the host, so a container's own limit is read too.
available_memory() {
  local bytes file limit
  bytes=$(($(sed -n 's/^MemAvailable: *\([0-9]*\) kB/\1/p' /proc/meminfo) * 1024))
  for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    if [[ -r $file ]] && read -r limit <"$file" && [[ $limit != max ]] && ((limit < bytes)); then
      bytes=$limit
    fi
  done
  echo "$bytes"
}

# One job for each core, unless memory would run out first.
job_count() {
  if [[ -n ${CMAKE_BUILD_PARALLEL_LEVEL-} ]]; then
    echo "$CMAKE_BUILD_PARALLEL_LEVEL"
    return
  fi
  local bytes_per_job=$((1500 << 20)) cores fitting
  cores=$(nproc)
  fitting=$(($(available_memory) / bytes_per_job))
  echo $((fitting < 1 ? 1 : fitting < cores ? fitting : cores))
}

# Every script makes the same choice, since a change of flags recompiles everything. A compiler
# that CI does not use may warn about anything, and that must not keep a user from serving.
warnings_are_errors() {
  if [[ -n ${CONCLAVE_WERROR-} ]]; then
    echo "$CONCLAVE_WERROR"
  elif [[ $(${CXX:-c++} -dumpversion) == 12 ]]; then
    echo ON
  else
    echo OFF
  fi
}

cmake_cache_value() { sed -n "s/^$1:[A-Z]*=//p" "$build/CMakeCache.txt"; }

# configure [NAME=VALUE...] runs CMake, unless the build folder has those settings already.
# A new folder leaves the tests out; one that has them keeps them.
configure() {
  local setting changes=() fresh=false
  if [[ ! -f $build/build.ninja || ! -f $build/CMakeCache.txt ||
    ! $(cmake_cache_value CMAKE_HOME_DIRECTORY) -ef $root ]]; then
    fresh=true
    changes=(--fresh -G Ninja -DCONCLAVE_TESTS=OFF)
  fi
  for setting in CMAKE_BUILD_TYPE=Release "CONCLAVE_WERROR=$(warnings_are_errors)" \
    ${CONCLAVE_CUDA_ARCHITECTURES:+"CONCLAVE_CUDA_ARCHITECTURES=$CONCLAVE_CUDA_ARCHITECTURES"} "$@"; do
    if $fresh || [[ $(cmake_cache_value "${setting%%=*}") != "${setting#*=}" ]]; then
      changes+=("-D$setting")
    fi
  done
  # The type tells this setting from an older folder's switch, whose ON is read as AUTO.
  setting=CONCLAVE_CUDA:STRING=${CONCLAVE_CUDA-}
  if [[ -n ${CONCLAVE_CUDA-} ]] &&
    { $fresh || ! grep -qFx "$setting" "$build/CMakeCache.txt"; }; then
    changes+=("-D$setting")
  fi
  if ((${#changes[@]} > 0)); then
    cmake -S "$root" -B "$build" "${changes[@]}" >/dev/null
  fi
}

# From here on, each GoogleTest program and each pytest run (see tests/conftest.py) leaves a report.
record_skips() {
  export CONCLAVE_TEST_REPORTS=$build/test-reports
  export GTEST_OUTPUT=xml:$CONCLAVE_TEST_REPORTS/
  rm -rf "$CONCLAVE_TEST_REPORTS"
  mkdir "$CONCLAVE_TEST_REPORTS"
}

# A user's machine may lack what a test needs, so only CI fails for it.
check_skips() {
  python "$root/scripts/lib/skips.py" "$CONCLAVE_TEST_REPORTS" ||
    [[ ${CONCLAVE_STRICT_SKIPS-} != 1 ]] ||
    die "make those tests run, or say in tests/expected_skips.toml why they cannot"
}

# Progress goes to stderr, which leaves stdout to what a script produces.
build_target() { cmake --build "$build" --parallel "$(job_count)" --target "$1" >&2; }
