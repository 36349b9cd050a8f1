name: tests

on: [push, pull_request]

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11"]
        env: [tests]
        include:
          - { os: ubuntu-latest, python: "3.11", env: "lint,slow,install" }
          - { os: ubuntu-latest, python: "3.11", env: native }
          - { os: ubuntu-latest, python: "3.10", env: oldest }
          - { os: ubuntu-latest, python: "3.14", env: newest }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install tox uv
      - run: python -m tox run -e ${{ matrix.env }}
