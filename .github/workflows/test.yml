name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # Hosted runners have no GPU, so this tests the CPU provider. The GPU suites skip themselves.
  cpu:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
          cache: pip
      - run: pip install -e ".[dev${{ runner.os == 'Linux' && ',clients' || '' }}]"
      - run: ruff check .
      - run: ruff format --check .
      - run: mypy
        if: runner.os == 'Linux'
      - run: pytest
