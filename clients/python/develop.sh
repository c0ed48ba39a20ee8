# Sourced by the scripts, from the repository's root. All that it makes goes under target/.

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
work=$target/python
export PYTHONPYCACHEPREFIX=$work/cache/bytecode RUFF_CACHE_DIR=$work/cache/ruff
export MYPY_CACHE_DIR=$work/cache/mypy

# Makes a virtual environment with the pinned tools. PYTHON picks the interpreter.
install_tools() {
  local python=${PYTHON:-python3}
  "$python" -c 'import ensurepip' 2>/dev/null || scripts/install python3-venv
  tools=$work/venv-$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
  if ! cmp -s clients/python/requirements.txt "$tools/requirements.txt"; then
    "$python" -m venv --clear "$tools"
    "$tools/bin/pip" install --quiet --disable-pip-version-check -r clients/python/requirements.txt
    cp clients/python/requirements.txt "$tools"
  fi
}

# Puts the program $1 on the PATH. Unless it is there, that takes version $2 from conda-forge.
from_conda_forge() {
  command -v "$1" >/dev/null || PATH=$PATH:$(scripts/install-conda "$1" "$2")
}

# Builds the extension and the server in the profile `debug` or `release`, and makes both findable.
build_package() {
  local flags=()
  [ "$1" = debug ] || flags=(--release)
  # An example brings in the dev-dependencies' features. Cargo then reuses what it has built for the
  # tests or benchmarks, where maturin would build every dependency again.
  PYO3_BUILD_EXTENSION_MODULE=1 PYO3_NO_PYTHON=1 \
    cargo build --workspace --locked --lib --bin tenure --example give_up "${flags[@]}"
  export PYTHONPATH=$work/$1 TENURE_BIN=$target/$1/tenure
  rm -rf "$PYTHONPATH"
  mkdir -p "$PYTHONPATH"
  cp -r clients/python/python/tenure "$PYTHONPATH"
  cp "$target/$1/lib_native.so" "$PYTHONPATH/tenure/_native.abi3.so"
}
