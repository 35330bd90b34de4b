name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The job to copy: the suite against a cluster in containers.
  cluster:
    name: Slurm ${{ matrix.slurm }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        slurm: ["22.05", "24.11", "26.05"]
    steps:
      - uses: actions/checkout@v4
      - name: The suite, attached to the cluster
        run: docker/run --slurm ${{ matrix.slurm }} --accept-defects testsuite
      - name: Every test, in sandboxes
        if: ${{ !cancelled() }}
        run: docker/run --slurm ${{ matrix.slurm }} --sandbox -n 4
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: slurm-${{ matrix.slurm }}
          path: atf-results

  rest:
    name: Linters, faults, profiles and detection
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: >-
          sudo env "PATH=$PATH" .ci/run
          packages lint readme root detection accounting-24.11 shards-24.11 containers
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: rest
          path: atf-results
