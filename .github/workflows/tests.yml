name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python scripts/run.py lint

  cpu:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}, ${{ matrix.torch }}, ${{ matrix.pytest }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
        python: ["3.10", "3.11", "3.13"]
        include:
          - { python: "3.10", torch: "torch==2.10.*", pytest: "pytest==8.*" }
          - { python: "3.11", torch: "torch==2.13.*", pytest: "pytest==9.*" }
          - { python: "3.13", torch: torch, pytest: pytest }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install "${{ matrix.torch }}" "${{ matrix.pytest }}" ".[dev]" ./examples/reference_backend
      - run: python -m pytest -n 3 --dist loadfile --c10d-require gloo

  gpu:
    # Self-hosted runners never run a fork's code. Set the variable GPU_RUNNERS once they exist.
    if: github.event_name != 'pull_request' && vars.GPU_RUNNERS == 'true'
    name: ${{ matrix.platform }}
    runs-on: [self-hosted, linux, "${{ matrix.platform }}"]
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        platform: [cuda, rocm]
    steps:
      - uses: actions/checkout@v4
      # The runner's own Python has the torch build that fits its GPUs.
      - run: python -m venv --system-site-packages .venv
      - run: .venv/bin/python -m pip install .
      - run: .venv/bin/python -m pytest tests/nccl tests/gloo --c10d-require nccl=2
