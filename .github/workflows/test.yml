name: test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the upgrade test installs earlier commits
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: scripts/setup test
      - run: .venv/bin/acp-leash doctor
      - if: runner.os == 'macOS'
        run: brew install tmux
      # On macOS: the escape matrix, and every test that is not marked linux_only.
      - if: ${{ !cancelled() }}
        run: scripts/test -q -m ""

  windows:
    runs-on: windows-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - uses: actions/setup-node@v4
        with:
          node-version: 26
      - run: npm install --global acpx@0.28.0
      - run: python -m venv .venv
      - run: .venv/Scripts/python -m pip install ".[test]"
      - run: .venv/Scripts/python -m pytest -q

  everything:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the upgrade test installs earlier commits
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo chown -R root . && sudo env "PATH=$PATH" .ci/run
