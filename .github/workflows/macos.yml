name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  metal:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Build
        id: build
        run: |
          python -m pip install --editable ".[test]"
          # The package installs without Metal if metal-cpp cannot be fetched. Here that is a failure.
          python -c "from jaxattn import _ffi; assert hasattr(_ffi, 'metal_handler'), _ffi.metal_left_out"
          python -m jaxattn info

      - name: Compile every variant with Apple's compiler
        run: |
          xcrun -sdk macosx metal --version
          python -m pytest --numprocesses auto tests/compile/test_metal.py

      # The runner's GPU is a virtual one. Each step below has something to say even if those before it failed.
      - name: Check against float64
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: python -m jaxattn check

      - name: Run the test suite on Metal
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: python -m pytest --numprocesses auto --all -k metal --ignore tests/compile/test_metal.py
