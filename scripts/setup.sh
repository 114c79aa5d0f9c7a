# shellcheck shell=bash
# Sourced by the other scripts: installs what is missing, and builds.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/meshcomm

build_packages=(g++ cmake ninja-build libabsl-dev libspdlog-dev libhwy-dev libasio-dev libxxhash-dev
  nlohmann-json3-dev libcli11-dev libgloo-dev libdlpack-dev catch2 python3)

# Installs the Debian packages that are absent, or prints the command when it may not.
install_packages() {
  local package missing=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  local as_root=()
  if ((EUID != 0)); then
    as_root=(sudo -n)
    if ! sudo -n true 2>/dev/null; then
      echo "Some packages are missing. Run this, then try again:" >&2
      echo "  sudo apt-get update && sudo apt-get install -y ${missing[*]}" >&2
      exit 1
    fi
  fi
  echo "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# install_python_tools NAME PACKAGE...: keeps them in the virtual environment $cache/NAME.
install_python_tools() {
  local environment=$cache/$1
  shift
  [[ $(cat "$environment/installed" 2>/dev/null) != "$*" ]] || return 0
  install_packages python3 python3-venv
  /usr/bin/python3 -m venv "$environment"
  "$environment/bin/pip" install --quiet --disable-pip-version-check "$@"
  echo "$*" >"$environment/installed"
}

# install_peer NAME: keeps a program that the slow extras and benchmarks compare with in $cache/NAME.
install_peer() {
  local environment=$cache/$1 packages
  case $1 in
    torch) packages=(python=3.12 "pytorch-cpu=2.13" safetensors numpy transformers) ;;
    openmpi) packages=(openmpi=5 ucx) ;;
    mpich) packages=(mpich) ;;
  esac
  install_conda_packages "$environment" "${packages[@]}"
}

# install_conda_packages FOLDER PACKAGE...
install_conda_packages() {
  local environment=$1
  shift
  [[ $(cat "$environment/installed" 2>/dev/null) != "$*" ]] || return 0
  if ! command -v micromamba >/dev/null; then
    echo "This needs $* from conda-forge. Install micromamba, then try again." >&2
    exit 1
  fi
  micromamba create --yes --quiet --prefix "$environment" --override-channels --channel conda-forge "$@"
  echo "$*" >"$environment/installed"
}

# build PRESET [TARGET...]
build() {
  local preset=$1
  shift
  install_packages "${build_packages[@]}"
  [[ -f $root/build/$preset/build.ninja ]] || cmake -S "$root" --preset "$preset" --log-level=NOTICE
  cmake --build "$root/build/$preset" --parallel "$(nproc)" ${1:+--target "$@"}
}
