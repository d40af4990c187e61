# Written by `kbuild ci github`. Change the kbuild settings and run it again, instead of editing this file.
name: kbuild check

on:
  pull_request:
  push:
    branches: ["main", "master"]
  workflow_dispatch:

permissions: {}

concurrency:
  group: kbuild-check-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

env:
  PROJECT: "./kernels_py"
  KBUILD_SOURCE: "./"

jobs:
  plan:
    name: plan
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: read
    outputs:
      build: ${{ steps.plan.outputs.build }}
      baseline: ${{ steps.plan.outputs.baseline }}
      test-cpu: ${{ steps.plan.outputs.test-cpu }}
      bench-cpu: ${{ steps.plan.outputs.bench-cpu }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@20cfd1bf945f4377ade1205e4dbc17946fc9a30d # v10.0.1
        with:
          enable-cache: false
          tool-dir: ${{ runner.temp }}/kbuild-tool
          tool-bin-dir: ${{ runner.temp }}/kbuild-bin
      - name: Install kbuild
        run: uv tool install --python '>=3.11.4' -- "${KBUILD_SOURCE:?Set ci.install in the kbuild settings}"
      - name: Plan
        id: plan
        env:
          GPUS: ${{ (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository) }}
          BENCHMARK: ${{ github.event_name == 'pull_request' }}
        run: >-
          kbuild ci plan "$PROJECT" --scope check --work "$RUNNER_TEMP/kbuild" --gpus "$GPUS" --benchmark "$BENCHMARK"
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: ${{ !cancelled() }}
        with:
          name: kbuild-record-plan
          overwrite: true
          path: |
            ${{ runner.temp }}/kbuild/plan

  check:
    name: check
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          fetch-depth: 0 # Some projects take their version from git.
          submodules: recursive
      - name: Check
        run: "ci/test"

  build:
    name: build ${{ matrix.title }}
    needs: [plan]
    if: ${{ !cancelled() && needs.plan.outputs.build }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.build) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          fetch-depth: 0 # Some projects take their version from git.
          submodules: recursive
      - uses: astral-sh/setup-uv@20cfd1bf945f4377ade1205e4dbc17946fc9a30d # v10.0.1
        with:
          enable-cache: false
          tool-dir: ${{ runner.temp }}/kbuild-tool
          tool-bin-dir: ${{ runner.temp }}/kbuild-bin
      - name: Install kbuild
        run: uv tool install --python '>=3.11.4' -- "${KBUILD_SOURCE:?Set ci.install in the kbuild settings}"
      - uses: actions/cache@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ~/.cache/kbuild/objects
          key: kbuild-${{ matrix.cache }}-${{ github.sha }}-${{ matrix.key }}
          restore-keys: kbuild-${{ matrix.cache }}-
      - name: Build
        env:
          TARGETS: ${{ matrix.targets }}
        run: kbuild ci job build "$PROJECT" --targets "$TARGETS" --work "$RUNNER_TEMP/kbuild"
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: ${{ !cancelled() }}
        with:
          name: kbuild-files-${{ matrix.key }}
          overwrite: true
          path: |
            ${{ runner.temp }}/kbuild/dist
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: ${{ !cancelled() }}
        with:
          name: kbuild-record-${{ matrix.key }}
          overwrite: true
          path: |
            ${{ runner.temp }}/kbuild/dist/manifest.json
            ${{ runner.temp }}/kbuild/dist/logs

  baseline:
    name: baseline ${{ matrix.title }}
    needs: [plan]
    if: ${{ !cancelled() && needs.plan.outputs.baseline }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.baseline) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          fetch-depth: 0 # Some projects take their version from git.
          submodules: recursive
      - uses: astral-sh/setup-uv@20cfd1bf945f4377ade1205e4dbc17946fc9a30d # v10.0.1
        with:
          enable-cache: false
          tool-dir: ${{ runner.temp }}/kbuild-tool
          tool-bin-dir: ${{ runner.temp }}/kbuild-bin
      - name: Install kbuild
        run: uv tool install --python '>=3.11.4' -- "${KBUILD_SOURCE:?Set ci.install in the kbuild settings}"
      - uses: actions/cache@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ~/.cache/kbuild/objects
          key: kbuild-${{ matrix.cache }}-${{ github.event.pull_request.base.sha }}-${{ matrix.key }}
          restore-keys: kbuild-${{ matrix.cache }}-
      - name: Go to the base commit
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: git checkout --quiet --recurse-submodules --detach "$BASE"
        continue-on-error: true
        id: base
      - name: Build the base commit
        env:
          TARGETS: ${{ matrix.targets }}
        run: kbuild ci job build "$PROJECT" --targets "$TARGETS" --work "$RUNNER_TEMP/kbuild"
        if: ${{ steps.base.outcome == 'success' }}
        continue-on-error: true # A broken base leaves nothing to compare with, and is no fault of this change.
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: ${{ !cancelled() }}
        with:
          name: kbuild-${{ matrix.key }}
          overwrite: true
          path: |
            ${{ runner.temp }}/kbuild/dist

  test-cpu:
    name: test ${{ matrix.title }}
    needs: [plan, build]
    if: ${{ !cancelled() && needs.plan.outputs.test-cpu }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.test-cpu) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          fetch-depth: 0 # Some projects take their version from git.
          submodules: recursive
      - uses: astral-sh/setup-uv@20cfd1bf945f4377ade1205e4dbc17946fc9a30d # v10.0.1
        with:
          enable-cache: false
          tool-dir: ${{ runner.temp }}/kbuild-tool
          tool-bin-dir: ${{ runner.temp }}/kbuild-bin
      - name: Install kbuild
        run: uv tool install --python '>=3.11.4' -- "${KBUILD_SOURCE:?Set ci.install in the kbuild settings}"
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: kbuild-files-${{ matrix.builds }}
          path: ${{ runner.temp }}/kbuild/parts
      - name: Test
        env:
          TARGETS: ${{ matrix.targets }}
        run: kbuild ci job test "$PROJECT" --targets "$TARGETS" --work "$RUNNER_TEMP/kbuild"
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: ${{ !cancelled() }}
        with:
          name: kbuild-record-${{ matrix.key }}
          overwrite: true
          path: |
            ${{ runner.temp }}/kbuild/dist/manifest.json
            ${{ runner.temp }}/kbuild/dist/logs

  bench-cpu:
    name: bench ${{ matrix.title }}
    needs: [plan, build, baseline]
    if: ${{ !cancelled() && needs.plan.outputs.bench-cpu }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.bench-cpu) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          fetch-depth: 0 # Some projects take their version from git.
          submodules: recursive
      - uses: astral-sh/setup-uv@20cfd1bf945f4377ade1205e4dbc17946fc9a30d # v10.0.1
        with:
          enable-cache: false
          tool-dir: ${{ runner.temp }}/kbuild-tool
          tool-bin-dir: ${{ runner.temp }}/kbuild-bin
      - name: Install kbuild
        run: uv tool install --python '>=3.11.4' -- "${KBUILD_SOURCE:?Set ci.install in the kbuild settings}"
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: kbuild-files-${{ matrix.builds }}
          path: ${{ runner.temp }}/kbuild/parts
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: kbuild-baseline-*
          path: ${{ runner.temp }}/kbuild/baseline-parts
      - name: Benchmark
        env:
          TARGETS: ${{ matrix.targets }}
        run: kbuild ci job bench "$PROJECT" --targets "$TARGETS" --work "$RUNNER_TEMP/kbuild"
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: ${{ !cancelled() }}
        with:
          name: kbuild-${{ matrix.key }}
          overwrite: true
          path: |
            ${{ runner.temp }}/kbuild/bench

  summary:
    name: summary
    needs: [plan, check, build, baseline, test-cpu, bench-cpu]
    if: ${{ always() }} # A skipped job would count as a passed check.
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@20cfd1bf945f4377ade1205e4dbc17946fc9a30d # v10.0.1
        with:
          enable-cache: false
          tool-dir: ${{ runner.temp }}/kbuild-tool
          tool-bin-dir: ${{ runner.temp }}/kbuild-bin
      - name: Install kbuild
        run: uv tool install --python '>=3.11.4' -- "${KBUILD_SOURCE:?Set ci.install in the kbuild settings}"
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: kbuild-record-*
          path: ${{ runner.temp }}/kbuild/parts
      - name: Summarise
        env:
          RESULTS: ${{ join(needs.*.result, ' ') }}
        run: kbuild ci merge "$RUNNER_TEMP/kbuild/parts" --out "$RUNNER_TEMP/kbuild/dist" --results "$RESULTS"
