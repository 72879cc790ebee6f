name: Wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Build the wheel
        run: |
          python -m pip install "cibuildwheel>=4.4,<5"
          python -m cibuildwheel --output-dir wheelhouse
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.os }}
          path: wheelhouse/*.whl
      - name: Install the wheel, and require its kernels
        run: |
          python -m pip install "$(echo wheelhouse/*.whl)[dev]"
          python -c "from bertsmith.runtime import native; print(native.active().name)"
      - name: Test
        # With CI set, the tests that need data from outside the repository would fail instead of skipping.
        run: env -u CI python -m pytest --numprocesses 2 --dist worksteal
        env:
          OMP_NUM_THREADS: "1"
