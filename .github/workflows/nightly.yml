# To use this in your project, copy it, change the lines marked "yours", and set the repository
# variable GPU_RUNNER to the label of a runner with GPUs. Until that is set, every job is skipped.
name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

# Two runs at once would each add to the history without the other's report.
concurrency: nightly-races

env:
  RACE_TESTS: examples # yours

jobs:
  shard:
    if: vars.GPU_RUNNER != ''
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install
        run: |
          python -m venv .venv
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
          .venv/bin/pip install ".[torch,xdist,native]" torch==2.13.0 # yours
      - uses: actions/cache/restore@v4
        with:
          path: history
          key: race-history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: race-history-
      - name: Probe
        env:
          SHARD: ${{ matrix.shard }}
          SHARDS: ${{ strategy.job-total }}
        # Exit 1 means that trials failed. One shard can't judge that: the merge does.
        run: |
          shopt -s nullglob
          nights=(history/*.json)
          baseline=()
          if (( ${#nights[@]} )); then baseline=(--race-baseline="${nights[-1]}"); fi
          pytest "$RACE_TESTS" -n 2 --race-require-gpu --race-budget=30m \
            --race-shard="$SHARD/$SHARDS" --race-seed="$GITHUB_RUN_ID" \
            --race-json="shard-$SHARD.json" "${baseline[@]}" || [ $? -eq 1 ]
      - uses: actions/upload-artifact@v4
        if: always() # a cancelled run writes its counts so far
        with:
          name: shard-${{ matrix.shard }}
          path: shard-${{ matrix.shard }}.json
          if-no-files-found: error
          overwrite: true

  report:
    needs: shard
    # After a failed shard too: its trials are reported as missing.
    if: ${{ !cancelled() && needs.shard.result != 'skipped' }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install . # yours: whatever installs pytest-raceprobe; torch isn't needed
      - uses: actions/download-artifact@v5
        with:
          pattern: shard-*
          path: shards
          merge-multiple: true
      - uses: actions/cache/restore@v4
        id: history
        with:
          path: history
          key: race-history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: race-history-
      - name: Merge and render
        # Named by run, so that a rerun replaces its report, and padded, so that names sort by age.
        run: |
          mkdir -p history
          raceprobe merge shards/*.json -o tonight.json
          cp tonight.json "history/$(printf %06d "$GITHUB_RUN_NUMBER").json"
          printf '%s\n' history/*.json | head -n -60 | xargs -r rm
          raceprobe report history --html races.html --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/cache/save@v4
        with:
          path: history
          key: ${{ steps.history.outputs.cache-primary-key }}
      - uses: actions/upload-artifact@v4
        with:
          name: races
          path: |
            tonight.json
            races.html
          overwrite: true
      # Last, so that a red night still has its page and its place in the trend.
      - name: Judge
        run: raceprobe merge shards/*.json -o tonight.json --check
