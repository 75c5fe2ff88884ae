name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  hosted:
    name: ${{ matrix.job }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        job:
          - lint
          - core
          - cpu
          - gpu_common
          - cuda_sm80
          - cuda_sm90
          - cuda_sm100
          - rocm_aiter
          - acme_gpu
          - jax_platform
          - numba_platform
          - onednn_linear
          - packaging
    env:
      # PyTorch's build for the CPU, which brings no GPU package with it.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      DEPTH: ${{ github.event_name != 'pull_request' && '--full' || '' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is the default. The rehearsal of scripts/offline needs the first.
          python-version: |
            3.12
            3.11
          cache: pip
          cache-dependency-path: constraints.txt
      - if: matrix.job == 'lint'
        run: |
          "$CONDA/bin/conda" create --yes --prefix "$RUNNER_TEMP/lint" --override-channels -c conda-forge actionlint
          sudo ln -s "$RUNNER_TEMP/lint/bin/actionlint" /usr/local/bin/
      - if: matrix.job == 'cpu' && env.DEPTH != ''
        run: scripts/install-arm-tools
      - run: scripts/test ${DEPTH:+"$DEPTH"} ${{ matrix.job }}

  # The repository variable HARDWARE_JOBS lists the jobs that have a runner, such as ["cuda_sm90", "rocm_aiter"].
  # A pull request's code never reaches those machines.
  hardware:
    name: ${{ matrix.job }} on hardware
    if: vars.HARDWARE_JOBS != '' && github.event_name != 'pull_request'
    runs-on: [self-hosted, linux, "${{ matrix.job }}"]
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        job: ${{ fromJSON(vars.HARDWARE_JOBS || '["none"]') }}
    steps:
      - uses: actions/checkout@v4
      - run: scripts/test --hardware "$JOB"
        env:
          JOB: ${{ matrix.job }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: report-${{ matrix.job }}
          path: fuseplane-check-*.json
