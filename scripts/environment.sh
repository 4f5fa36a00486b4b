# Sourced from the top of the checkout: installs the package into .venv, with the extras in $1, and activates it.
# Set PYTHON to choose the interpreter.

extras=$1
if command -v nvidia-smi >/dev/null; then
  # CUDA 13 needs driver 580.
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | head -n 1 || true)
  if [[ $driver =~ ^([0-9]+)\. ]]; then
    if ((BASH_REMATCH[1] >= 580)); then extras+=,cuda13; else extras+=,cuda12; fi
  fi
elif [[ $extras == *test* && $(uname) == Linux ]]; then
  extras+=,nvrtc
  command -v clang++ >/dev/null || extras+=,clang
fi

[[ -x .venv/bin/python ]] || "${PYTHON:-python3}" -m venv .venv
source .venv/bin/activate

# Python and kernel sources are used in place, so only these call for a new build.
stamp=.venv/installed-$(cat pyproject.toml CMakeLists.txt ffi/*.* | cksum | cut -d ' ' -f 1)
missing=
for extra in ${extras//,/ }; do
  grep -qsx "$extra" "$stamp" || missing=yes
done
if [[ $missing ]]; then
  echo "Installing jaxattn[$extras] into .venv" >&2
  python -m pip install --quiet --disable-pip-version-check --no-compile --editable ".[$extras]"
  find .venv -maxdepth 1 -name 'installed-*' ! -path "$stamp" -delete
  printf '%s\n' ${extras//,/ } >>"$stamp"
fi
