name: Slurm GPU acceptance
description: Runs atf's doctor and its suite on a folder of Slurm configuration, in a container.

inputs:
  config:
    description: The folder with slurm.conf and gres.conf.
    required: true
  slurm:
    description: The Slurm version, in quotes. `docker/build --list` names them.
    default: ""
  tests:
    description: Which checks to run, as for pytest's -m. All of them by default.
    default: ""
  artifact:
    description: >-
      The name under which the report is kept. The Slurm version is added to it. Give "" to upload
      nothing, as GitHub Enterprise Server needs.
    default: atf-report

outputs:
  results:
    description: The folder with the report.
    value: ${{ runner.temp }}/atf

runs:
  using: composite
  steps:
    - shell: bash
      # Through variables, so that no input is read as a command.
      env:
        CONFIG: ${{ inputs.config }}
        SLURM: ${{ inputs.slurm }}
        TESTS: ${{ inputs.tests }}
      run: |
        "$GITHUB_ACTION_PATH/docker/check" "$CONFIG" "$SLURM" "$RUNNER_TEMP/atf" -n 4 -m "$TESTS"
    - uses: actions/upload-artifact@v4
      if: ${{ !cancelled() && inputs.artifact != '' }}
      with:
        name: ${{ inputs.artifact }}${{ inputs.slurm && '-' }}${{ inputs.slurm }}
        path: ${{ runner.temp }}/atf
