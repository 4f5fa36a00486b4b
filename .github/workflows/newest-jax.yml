# Runs every test on the newest release of jax, so that a change there shows here before users meet it.
name: Newest jax

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install
        run: |
          source scripts/environment.sh test
          python -m pip install --upgrade jax jaxlib
          python -m jaxattn info
      - run: scripts/test --all
      - if: ${{ !cancelled() }}
        run: scripts/test-gpu-compiler
