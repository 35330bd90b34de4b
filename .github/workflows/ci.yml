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
  versions:
    runs-on: ubuntu-24.04
    outputs:
      slurm: ${{ steps.list.outputs.slurm }}
    steps:
      - uses: actions/checkout@v4
      - id: list
        run: echo "slurm=$(docker/build --list | jq -cRn '[inputs]')" >>"$GITHUB_OUTPUT"

  cluster:
    needs: versions
    name: Slurm ${{ matrix.slurm }}
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        slurm: ${{ fromJSON(needs.versions.outputs.slurm) }}
    steps:
      - uses: actions/checkout@v4
      - name: The suite, attached to the cluster
        run: docker/run --slurm ${{ matrix.slurm }} --accept-defects testsuite
      - name: Every test, in sandboxes
        if: ${{ !cancelled() }}
        run: docker/run --slurm ${{ matrix.slurm }} --sandbox -n 4
      - name: The action, on a sample site
        if: ${{ !cancelled() }}
        uses: ./
        with: {config: tests/containers/site, slurm: "${{ matrix.slurm }}", tests: smoke}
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
      - run: |
          . docker/lib.sh
          sudo env "PATH=$PATH" .ci/run packages lint readme root detection containers \
            production {accounting,shards}-"$DEFAULT_VERSION"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: rest
          path: atf-results
