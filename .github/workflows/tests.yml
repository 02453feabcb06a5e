name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  # With every extra, on a software GPU and an emulated arm64 processor. A test that lacks a package fails here.
  linux:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, test-slow, test-lowest]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install system packages
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq --yes --no-install-recommends qemu-user gcc-aarch64-linux-gnu \
            libc6-dev-arm64-cross libvulkan1 mesa-vulkan-drivers dataset-fashion-mnist tmux
      - if: matrix.target != 'test-lowest'
        run: make everything
      - run: make ${{ matrix.target }}

  # What a user installs, on the systems that .ci/run can only emulate or cannot reach.
  systems:
    name: ${{ matrix.system }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {system: ubuntu-24.04-arm, python: "3.13"}
          - {system: macos-latest, python: "3.13"}
          - {system: macos-15-intel, python: "3.12"}
          - system: windows-latest
            python: "3.12"
            # These are WINDOWS_TESTS in the Makefile. Many other tests fork, or send POSIX signals.
            tests: >-
              tests/operations/test_table.py tests/track tests/base tests/cli/train/test_endings.py
              tests/train/test_checkpoints.py
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install -e ".[dev,pictures,plot]"
      - run: wholestep devices
      - run: wholestep train cnn --epochs 2 --device cpu
      # Without CI in the environment, a test that needs another extra skips.
      - run: env -u CI python -m pytest -n auto ${{ matrix.tests }}
