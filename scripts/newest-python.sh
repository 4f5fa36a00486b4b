# Sourced by a script that tests on the newest jax: sets $python to an interpreter for that, or ends the script.

# pyenv's shims are on the path even for versions that are not selected, so each candidate is tried.
for python in python3.12 python3.13 python3.14 python3 "${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/3.1[2-9]*/bin/python; do
  if "$python" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then return; fi
done
echo "Skipping the tests on the newest jax: it needs Python 3.12 or later, and none was found." >&2
exit 0
