# To use this in your project, copy the `races` job and change the lines marked "yours".
name: Pull request

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  races:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    env:
      RACE_TESTS: examples # yours
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install ".[torch,xdist]" torch==2.13.0 # yours
      - name: Probe
        run: >-
          pytest "$RACE_TESTS" -n 2 --race-budget=5m
          --race-json=races.json --race-html=races.html
          --race-markdown="$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always() # a cancelled run writes its counts so far
        with:
          name: races
          path: |
            races.json
            races.html

  tox:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", environments: "lint,py311-torch" }
          - { python: "3.14", environments: modern }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: pip install tox
      - run: tox run --skip-missing-interpreters false -e ${{ matrix.environments }}
