# Lint, types, the manual and every test, with the kernels in the simulator.
name: Linux

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # The last version is the default, and gets the oldest supported jax. The newest jax needs the other.
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.12
            3.11
      - run: .ci/run
