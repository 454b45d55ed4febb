# The fast lane and the notebooks on each system. docs/hardware.md says whether this has run.
name: systems

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: systems-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Fast lane
        run: python start.py test --fast --torch cpu
      - name: Notebooks
        if: ${{ !cancelled() }}
        run: python start.py test --device cpu
      - name: Keep the notebooks with their outputs
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: notebooks-${{ matrix.system }}
          path: hardware_runs
