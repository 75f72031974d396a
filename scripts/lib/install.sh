# shellcheck shell=bash disable=SC2154  # common.sh sets root and cache
# What must be installed, and how. Each function is silent when nothing is missing.

build_packages=(
  ca-certificates ccache cmake g++ mold ninja-build patch pkgconf
  libabsl-dev libcli11-dev libcurl4-openssl-dev libfmt-dev libgloo-dev libgrpc++-dev libhwy-dev
  libnghttp2-dev libpcre2-dev libprotobuf-dev libre2-dev libspdlog-dev libssl-dev libutf8proc-dev
  libxxhash-dev libyaml-cpp-dev cppzmq-dev nlohmann-json3-dev prometheus-cpp-dev protobuf-compiler
  protobuf-compiler-grpc zlib1g-dev
)
test_packages=(
  iproute2 libbenchmark-dev libgmock-dev libgtest-dev librapidcheck-dev openssl patchelf
  python3-venv
)
lint_packages=(clang-format-19 clang-tidy-19 clang-tools-19 libclang-rt-19-dev shellcheck)

tools=$cache/tools

# Debian 12's default Boost is too old. Later releases, and Ubuntu 24.04, default to 1.83.
if grep -qsx 'VERSION_CODENAME=bookworm' /etc/os-release; then
  build_packages+=(libboost1.81-dev)
  test_packages+=(libboost-context1.81-dev)
else
  build_packages+=(libboost-dev)
  test_packages+=(libboost-context-dev)
fi

install_for_build() {
  install_packages "${build_packages[@]}"
  install_xgrammar
  install_kernel_headers
}

# The linters are here for the tests of scripts/lint.
install_for_tests() {
  install_packages "${build_packages[@]}" "${test_packages[@]}" "${lint_packages[@]}"
  install_xgrammar
  install_python_packages
  install_quantizers
  install_kernel_headers
  export PATH=$PATH:$tools/bin
  install_prometheus
  install_optional_tools grpcurl:grpcurl helm:kubernetes-helm kube-apiserver:kubernetes-server \
    etcd:etcd
}

install_for_lint() {
  install_packages "${build_packages[@]}" "${test_packages[@]}" "${lint_packages[@]}"
  install_xgrammar
  install_python_packages
  install_kernel_headers
}

install_packages() {
  if ! command -v apt-get >/dev/null; then
    say "there is no apt here; assuming that the equivalents of these are installed: $*"
    return
  fi
  local installed package missing=()
  # It fails if it has never heard of one of them, and still lists the others.
  installed=$(dpkg-query --show --showformat='${db:Status-Status}:${Package} ' "$@" 2>/dev/null) ||
    true
  for package in "$@"; do
    [[ " $installed" == *" installed:$package "* ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  ((EUID == 0)) || command -v sudo >/dev/null ||
    die "packages are missing, and so is sudo. As root, run: apt-get install ${missing[*]}"
  say "installing ${missing[*]}"
  update_package_lists
  apt_get install --no-install-recommends "${missing[@]}" >/dev/null ||
    die "apt-get failed. As root, try: apt-get install ${missing[*]}"
}

apt_get() {
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  "${apt[@]}" "$@" </dev/null
}

# One unreachable source among several need not matter.
update_package_lists() { apt_get update >&2 || say "apt-get update failed; using the lists at hand"; }

# cmake/XGrammar.cmake looks for them in the cache.
install_xgrammar() {
  install_sources xgrammar 0.2.8 8305646fd2b319d6c3003f51a1665e54cbbe9cba1fb636bc41d0b46434ccbb80
}

# install_sources PACKAGE VERSION SHA256 unpacks a Python package's source archive as
# $cache/PACKAGE-VERSION. pip knows which index the machine uses.
install_sources() {
  local package=$1 version=$2 digest=$3
  local release=$package-$version
  [[ ! -d $cache/$release ]] || return 0
  install_packages python3-pip
  mkdir -p "$cache"
  (
    flock 9
    [[ ! -d $cache/$release ]] || exit 0
    say "fetching the sources of $package into $cache/$release"
    download=$(mktemp --directory "$cache/download.XXXXXX")
    trap 'rm -rf "$download"' EXIT
    echo "$package==$version --hash=sha256:$digest" >"$download/requirements.txt"
    PATH=/usr/bin:$PATH PYTHONPATH=$root/scripts/lib/metadata_only PYTHONDONTWRITEBYTECODE=1 \
      python3 -m pip download --quiet --disable-pip-version-check --no-cache-dir --no-deps \
      --no-binary :all: --no-build-isolation --dest "$download" \
      --requirement "$download/requirements.txt" >&2 ||
      die "pip could not fetch $release.tar.gz; unpack a copy of it in $cache"
    tar --extract --no-same-owner --file "$download/$release.tar.gz" --directory "$download"
    mv "$download/$release" "$cache/"
  ) 9>"$cache/$package.lock"
}

# Puts the environment first on PATH. Every checkout shares it, hence the lock.
install_python_packages() {
  local venv=$cache/venv requirements=$root/scripts/requirements.txt
  mkdir -p "$cache"
  (
    flock 9
    if [[ ! -x $venv/bin/python || ! -x $venv/bin/pip ]]; then
      # The distribution's Python is recent enough; the first on PATH may not be.
      PATH=/usr/bin:$PATH python3 -m venv --clear "$venv"
    fi
    if ! cmp --silent "$requirements" "$venv/requirements.txt"; then
      say "installing Python packages in $venv"
      "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-cache-dir \
        --requirement "$requirements" >&2
      cp "$requirements" "$venv/requirements.txt"
    fi
  ) 9>"$cache/venv.lock"
  export PATH=$venv/bin:$PATH
}

# They go inside the environment, where tests/quantizers.py looks, but not on its path. Some are
# not published for every processor, and the tests that need them then skip.
install_quantizers() {
  local target=$cache/venv/quantizers requirements=$root/scripts/quantizers.txt
  (
    flock 9
    ! cmp --silent "$requirements" "$target/requirements.txt" || exit 0
    say "installing quantizers in $target"
    rm -rf "$target"
    if python -m pip install --quiet --disable-pip-version-check --no-cache-dir --no-deps \
      --no-compile --use-pep517 --target "$target" --requirement "$requirements" >&2; then
      cp "$requirements" "$target/requirements.txt"
    else
      say "the quantizers could not be installed; their tests will be skipped"
    fi
  ) 9>"$cache/venv.lock"
}

# Unpacks them where cmake/Cuda.cmake looks. Only CONCLAVE_CUDA=ON insists on them.
install_kernel_headers() {
  command -v nvcc >/dev/null || [[ -x /usr/local/cuda/bin/nvcc || ${CONCLAVE_CUDA-} == ON ]] ||
    return 0
  unpack_wheel cutlass nvidia-cutlass==4.2.0.0 \
    f9599ada45c7bcb6bf53f7d3f0a7d154183e53451c01bfa59eecd37dd4a693f6 .
  unpack_wheel flashinfer-0.7.8 flashinfer-python==0.7.8.post1 \
    aff70527aa7f44c7d149883375d12b2809bf400664160e9eae144872821558e5 \
    flashinfer/data/{include,cccl} flashinfer_python-0.7.8.post1.dist-info/licenses
}

# unpack_wheel FOLDER REQUIREMENT SHA256 PATH... keeps those paths of it in $cache/FOLDER.
unpack_wheel() {
  local folder=$cache/$1 requirement=$2 digest=$3
  shift 3
  [[ ! -d $folder ]] || return 0
  install_packages python3-pip
  mkdir -p "$cache"
  (
    flock 9
    [[ ! -d $folder ]] || exit 0
    say "fetching the headers of $requirement into $folder"
    download=$(mktemp --directory "$cache/download.XXXXXX")
    trap 'rm -rf "$download"' EXIT
    echo "$requirement --hash=sha256:$digest" >"$download/requirements.txt"
    if PATH=/usr/bin:$PATH python3 -m pip install --quiet --disable-pip-version-check \
      --no-cache-dir --no-deps --no-compile --target "$download/all" \
      --requirement "$download/requirements.txt" >&2; then
      mkdir "$download/kept"
      (cd "$download/all" && cp --recursive --link --parents "$@" ../kept)
      mv --no-target-directory "$download/kept" "$folder"
    else
      say "pip could not fetch $requirement; Hopper will use the portable kernels in its place"
    fi
  ) 9>"$folder.lock"
}

# Installing the package would start a service, so its two programs are only unpacked.
install_prometheus() {
  ! command -v prometheus >/dev/null || ! command -v promtool >/dev/null || return 0
  if ! command -v apt-get >/dev/null; then
    say "there is no apt here; install prometheus and promtool yourself"
    return
  fi
  say "installing Prometheus in $tools"
  (
    cd "$(mktemp --directory)" || exit
    trap 'rm -rf "$PWD"' EXIT
    download_prometheus 2>/dev/null || { update_package_lists && download_prometheus; } ||
      die "apt-get could not download prometheus"
    for package in *.deb; do dpkg --extract "$package" .; done
    install -D --target-directory="$tools/bin" usr/bin/prometheus usr/bin/promtool
  )
}

download_prometheus() {
  local packages=(prometheus)
  # Releases after Debian 12 package it separately.
  if apt-cache show promtool 2>/dev/null | grep -x 'Package: promtool' >/dev/null; then
    packages+=(promtool)
  fi
  apt-get -qq -o APT::Sandbox::User="$(id --user --name)" download "${packages[@]}" </dev/null >&2
}

# install_optional_tools PROGRAM:PACKAGE... takes from conda-forge what the distributions lack. The
# tests that need a program skip without it.
install_optional_tools() {
  local tool missing=()
  command -v micromamba >/dev/null || return 0
  for tool in "$@"; do
    command -v "${tool%%:*}" >/dev/null || missing+=("${tool#*:}")
  done
  ((${#missing[@]} > 0)) || return 0
  say "installing ${missing[*]} in $tools"
  # This makes the folder an environment, which `create` refuses to do if it holds anything.
  mkdir -p "$tools/conda-meta"
  touch "$tools/conda-meta/history"
  micromamba install --yes --quiet --prefix "$tools" --override-channels --channel conda-forge \
    "${missing[@]}" >&2 || say "${missing[*]} could not be installed; some tests will be skipped"
}
