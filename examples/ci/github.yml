# Copy this to .github/workflows/. The runners have forge installed, and `forge doctor` passes on them.
name: forge

on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: "17 2 * * *"

env:
  FORGE_REMOTE_CACHE: grpcs://cache.example.com:9092
  # A pull request's token may write only to namespaces that main never reads.
  FORGE_REMOTE_TOKEN: ${{ github.event_name == 'pull_request' && secrets.FORGE_PR_TOKEN || secrets.FORGE_MAIN_TOKEN }}
  FLAGS: >-
    --locked --remote-upload
    ${{ github.event_name == 'pull_request' && format('--cache-namespace pr-{0}', github.event.number) || '' }}
    ${{ github.event_name == 'schedule' && '--param build_type=Debug' || '' }}

jobs:
  build:
    runs-on: [self-hosted, cpu]
    steps:
      - uses: actions/checkout@v4
      - run: xargs forge build //... -k <<< "$FLAGS"

  test:
    needs: build
    runs-on: [self-hosted, gfx942]
    strategy:
      fail-fast: false
      matrix:
        part: [1, 2]
    steps:
      - uses: actions/checkout@v4
      - run: xargs forge test //... --no-build --partition ${{ matrix.part }}/2 --summary-json "$RUNNER_TEMP/part-${{ matrix.part }}.json" <<< "$FLAGS"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: part-${{ matrix.part }}
          path: ${{ runner.temp }}/part-${{ matrix.part }}.json

  verdict:
    needs: test
    if: ${{ !cancelled() }}
    runs-on: [self-hosted, cpu]
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: ${{ runner.temp }}/parts
          merge-multiple: true
      - run: forge report --merge "$RUNNER_TEMP"/parts/*.json --junit junit.xml

  # It runs the cases that `select = "functions"` has reused by day, so it has the day's parameters.
  audit:
    if: github.event_name == 'schedule'
    runs-on: [self-hosted, gfx942]
    steps:
      - uses: actions/checkout@v4
      - run: forge test //... --audit-selection --locked --remote-upload

  publish:
    needs: verdict
    if: github.event_name == 'push'
    runs-on: [self-hosted, cpu]
    steps:
      - uses: actions/checkout@v4
      - run: forge run --locked //docs:publish
        env:
          DOCS_TOKEN: ${{ secrets.DOCS_TOKEN }}
