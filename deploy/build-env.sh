# shellcheck shell=bash
# Sourced by the scripts that build: moves to the root of the checkout and supplies protoc,
# which the cargo feature `etcd` needs.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

if ! command -v cargo >/dev/null; then
  echo "cargo is not on the PATH. Install Rust from https://rustup.rs and try again." >&2
  exit 1
fi

if [[ -z ${PROTOC:-} ]]; then
  PROTOC=$(cargo run --quiet --locked --package kubeveil-protoc) || exit
  export PROTOC
fi
