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
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # With the CPU build already there, the script does not fetch the CUDA one.
      - run: |
          python -m pip install uv
          python -m venv .venv
          uv pip install --python .venv --torch-backend cpu --constraint constraints.txt torch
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
        exclude:
          # That Python goes with torch 2.10, whose Windows wheel has no transport for gloo.
          - { os: windows-latest, python: "3.10" }
        include:
          - { python: "3.10", torch: "torch==2.10.*", pytest: "pytest==8.*" }
          - { python: "3.11", torch: "torch==2.13.*", pytest: "pytest==9.*" }
          # A new release's warnings are shown, and fail only the rows that pin a release.
          - { python: "3.13", torch: torch, pytest: pytest, options: "-o filterwarnings=default" }
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install uv
      - run: uv pip install --system --torch-backend cpu "${{ matrix.torch }}" "${{ matrix.pytest }}" ".[dev]" ./examples/reference_backend
      # With the exhaustive tests, and with every fork server a new interpreter.
      - run: python -m pytest -n 3 --dist loadfile --c10d-require gloo ${{ matrix.options }}
        env: { COLD: "1" }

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
      - uses: actions/checkout@v6
      # The runner's own Python has the torch build that fits its GPUs. That Python may itself be a
      # virtual environment, which --system-site-packages would not reach.
      - run: |
          python -m venv "$RUNNER_TEMP/env"
          packages=$("$RUNNER_TEMP/env/bin/python" -c "import site; print(site.getsitepackages()[0])")
          python -c "import sys; print(*sys.path[1:], sep='\n')" > "$packages/runner.pth"
          echo "$RUNNER_TEMP/env/bin" >> "$GITHUB_PATH"
      - run: python -m pip install .
      # Tests of more ranks than there are GPUs share them. Whatever is still skipped is listed.
      - run: python -m pytest tests/nccl tests/gloo --c10d-require nccl=2 --c10d-share-gpu -rfEs
