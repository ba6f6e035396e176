# To use this in your project, copy it, change the lines marked "yours", and set the repository
# variable GPU_RUNNER to the label of a runner with GPUs. Until that is set, every job is skipped.
name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      everything:
        description: Probe every test
        type: boolean

permissions:
  actions: read # for the JUnit files of other runs
  contents: read

# Two runs at once would each add to the history without the other's report.
concurrency: nightly-races

env:
  RACE_TESTS: examples # yours
  RACE_BUDGET: 30m # yours
  RACE_WORKERS: "2" # yours
  RACE_FULL_DAY: Sunday # yours: when every test is probed
  CI_WORKFLOW: pull-request.yml # yours: the one that uploads artifacts named junit*

jobs:
  # Once, so that every shard chooses the same tests.
  plan:
    if: vars.GPU_RUNNER != ''
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: actions/cache/restore@v4
        with:
          path: history
          key: race-history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: race-history-
      - name: Fetch the last day's JUnit files
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          mkdir -p junit
          gh run list --workflow "$CI_WORKFLOW" --created ">=$(date -u -d '25 hours ago' +%FT%TZ)" \
            --limit 200 --json databaseId --jq '.[].databaseId' > runs.txt
          while read -r run; do
            gh run download "$run" --pattern 'junit*' --dir "junit/$run" || echo "None from $run"
          done < runs.txt
      - name: Choose the tests
        env:
          EVERYTHING: ${{ inputs.everything }}
        # Those that failed in CI or in the last week's nights, and those edited in the last day.
        run: |
          shopt -s nullglob
          nights=(history/*/)
          yesterday=$(git rev-list -1 --first-parent --before='25 hours ago' HEAD)
          : > choice.txt
          if [[ $EVERYTHING == true || $(date -u +%A) == "$RACE_FULL_DAY" ]]; then exit; fi
          if [[ ${#nights[@]} == 0 || -z $yesterday ]]; then exit; fi
          echo "--race-changed=$yesterday" >> choice.txt
          mapfile -t week < <(printf '%s\n' "${nights[@]}" | tail -n 7)
          find junit "${week[@]}" -name '*.xml' -size +0 -printf '--race-from=%p\n' >> choice.txt
      - uses: actions/upload-artifact@v4
        with:
          name: plan
          path: |
            choice.txt
            history
            junit
          overwrite: true

  shard:
    needs: plan
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    env:
      SHARD: ${{ matrix.shard }}
      SHARDS: ${{ strategy.job-total }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
          "$RUNNER_TEMP/venv/bin/pip" install ".[torch,xdist,native]" torch==2.13.0 # yours
      - uses: actions/download-artifact@v5
        with:
          name: plan
      - name: Probe
        id: probe
        continue-on-error: true # one shard can't judge failed trials: the merge does
        # A cancelled step's shell is sent the signal, so pytest must take the shell's place.
        run: |
          mapfile -t choice < choice.txt
          exec pytest "$RACE_TESTS" -n "$RACE_WORKERS" "${choice[@]}" --race-require-gpu \
            --race-budget="$RACE_BUDGET" --race-history=history \
            --race-shard="$SHARD/$SHARDS" --race-seed="$GITHUB_RUN_ID" \
            --race-json="shards/$SHARD.json" --junitxml="shards/$SHARD.xml"
      - uses: actions/upload-artifact@v4
        if: always() # a cancelled run writes its counts so far
        with:
          name: shard-${{ matrix.shard }}
          path: shards
          if-no-files-found: error
          overwrite: true
      - name: Fail if pytest failed for another reason than a test
        if: steps.probe.outcome == 'failure'
        run: |
          grep -Eq '"outcome": ?"failed"' "shards/$SHARD.json"

  report:
    needs: [plan, shard]
    # After a failed or cancelled shard too: its trials are reported as missing.
    if: always() && needs.plan.result == 'success'
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install
        run: pip install . # yours: whatever installs pytest-raceprobe; torch isn't needed
      - uses: actions/download-artifact@v5
        with:
          name: plan
      - uses: actions/download-artifact@v5
        with:
          pattern: shard-*
          path: shards
          merge-multiple: true
      - name: Merge and render
        # Named by run, so that a rerun replaces its night, and padded, so that names sort by age.
        run: |
          night=history/$(printf %06d "$GITHUB_RUN_NUMBER")
          raceprobe merge shards -o tonight.json
          mkdir -p "$night"
          cp tonight.json "$night"
          find shards -name '*.xml' -exec cp {} "$night" \;
          printf '%s\n' history/*/ | head -n -60 | xargs -r rm -r
          raceprobe report history --html races.html --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/cache/save@v4
        with:
          path: history
          key: race-history-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v4
        with:
          name: races
          path: |
            tonight.json
            races.html
          overwrite: true
      # Last, so that a red night still has its page and its place in the trend.
      - name: Judge
        run: raceprobe merge shards -o tonight.json --check
