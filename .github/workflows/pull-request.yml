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
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 20
    env:
      RACE_TESTS: examples # yours
      RACE_BUDGET: 5m # yours
      RACE_WORKERS: "2" # yours
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # so that the base branch is there to compare with
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - name: Install
        run: pip install ".[torch,xdist]" torch==2.13.0 # yours
      # What the nightly job has found, to tell a known flake from one that this change adds.
      - uses: actions/cache/restore@v4
        with:
          path: history
          key: race-history-latest
          restore-keys: race-history-
      - name: Probe
        # A cancelled step's shell is sent the signal, so pytest must take the shell's place.
        run: >-
          exec pytest "$RACE_TESTS" -n "$RACE_WORKERS" --race-changed="origin/$GITHUB_BASE_REF"
          --race-budget="$RACE_BUDGET" --race-history=history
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
          - { python: "3.11", environments: "lint,page,py311-torch" }
          - { python: "3.14", environments: modern }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: pip install tox
      - run: >-
          tox run --skip-missing-interpreters false -e ${{ matrix.environments }}
          -- --junitxml=junit.xml
      # For the nightly job, which probes the tests that failed here.
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: junit-${{ strategy.job-index }}-${{ github.run_attempt }}
          path: junit.xml
          retention-days: 3
