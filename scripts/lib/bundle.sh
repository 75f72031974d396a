# shellcheck shell=bash
# Makes a folder of programs independent of this machine's libraries.

# These are compiled into the program, so no shared library speaks for them.
compiled_in=(/usr/include/boost/version.hpp /usr/include/CLI/App.hpp /usr/include/nlohmann/json.hpp)

# libibverbs shares a private ABI with the host's InfiniBand drivers, and a process has one copy of
# it, which NCCL must be able to use. libnl is here only for its sake.
# The host's NCCL and its plugins may likewise need the host's C++ runtime. That is backward
# compatible, and a distribution with a glibc as new as this machine's has a runtime as new.
from_the_host='^lib(ibverbs|nl-3|nl-route-3|stdc\+\+|gcc_s)\.so'

# Prints the name and version of each package that owns one of the files. dpkg may know a file of
# /usr/lib by its name in /lib, hence the wildcard.
owners_of() {
  realpath -- "$@" | sed 's|^/usr||; s|^|*|' | xargs --delimiter='\n' dpkg-query --search |
    sed 's/: .*//' | sort --unique | xargs dpkg-query --show
}

# bundle_libraries PREFIX copies what the programs in PREFIX/bin need into the folder that the RPATH
# of cmake/Install.cmake names.
bundle_libraries() {
  local glibc resolved name path libraries=()
  install_packages patchelf
  glibc=$(dpkg-query --listfiles "libc6:$(dpkg --print-architecture)")$'\n'
  resolved=$(env -u LD_LIBRARY_PATH -u LD_PRELOAD ldd "$1"/bin/* | grep -F ' => ')
  while read -r name _ path _; do
    [[ $path == /* ]] || die "the program needs $name, which is not installed"
    [[ $glibc != *"/${name##*/}"$'\n'* && ! $name =~ $from_the_host ]] || continue
    install -D --mode=644 "$path" "$1/lib/conclave/$name"
    libraries+=("$path")
  done <<<"$resolved"
  make_verbs_optional "$1/lib/conclave"
  bundle_notices "$1/share/doc/conclave/third-party" "${libraries[@]}" "${compiled_in[@]}"
}

# make_verbs_optional FOLDER lets the Gloo there load on a host with no libibverbs, which it links
# for a transport that Conclave does not use. It gets an ELF auxiliary filter in its place: that
# passes on the host's functions if there are any, and otherwise has its own, which only trap.
make_verbs_optional() {
  local filter=libibverbs-optional.so gloo work
  gloo=$(echo "$1"/libgloo.so.*)
  work=$(mktemp --directory)
  nm --dynamic --undefined-only "$gloo" | awk -F '[ @]+' -v work="$work" '$4 ~ /^IBVERBS_/ {
    print "extern \"C\" void " $3 "() { __builtin_trap(); }" >work "/filter.cc"
    names[$4] = names[$4] $3 "; "
  } END { for (version in names) print version " { " names[version] "};" >work "/versions" }'
  if [[ -f $work/filter.cc ]]; then
    "${CXX:-c++}" -shared -fPIC -nostdlib -o "$1/$filter" "$work/filter.cc" \
      "-Wl,--soname=$filter,--auxiliary=libibverbs.so.1,--version-script=$work/versions"
    patchelf --replace-needed libibverbs.so.1 "$filter" "$gloo"
  fi
  rm -r "$work"
}

# bundle_notices FOLDER FILE... copies the copyright notices of the packages that own the files.
bundle_notices() {
  local package
  mkdir -p "$1"
  owners_of "${@:2}" >"$1/versions.txt" || die "a library belongs to no package, so has no notice"
  while read -r package _; do
    install --mode=644 "/usr/share/doc/${package%:*}/copyright" "$1/${package%:*}.copyright"
  done <"$1/versions.txt"
  # The notices cite these in place of quoting them.
  cp --recursive --dereference /usr/share/common-licenses "$1/"
}
