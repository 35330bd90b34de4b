# Prometheus alert rules for the metrics of `atf nightly` and --atf-metrics. See docs/nightly.md.
groups:
  - name: slurm-atf
    rules:
      - alert: SlurmGpuCheckFailed
        expr: atf_verdict{verdict="failed"} == 1
        labels: {severity: critical}
        annotations:
          summary: "The GPU check of {{ $labels.cluster }} found a fault. Its report names it."

      - alert: SlurmGpuCheckIncomplete
        expr: atf_verdict{verdict=~"incomplete|nothing was checked"} == 1
        labels: {severity: warning}
        annotations:
          summary: "The GPU check of {{ $labels.cluster }} could not check everything."

      - alert: SlurmGpuCheckStale
        expr: time() - atf_run_timestamp_seconds > 26 * 3600
        labels: {severity: warning}
        annotations:
          summary: "No GPU check of {{ $labels.cluster }} has ended for over a day."

      # Such a run would keep SlurmGpuCheckStale quiet until that date.
      - alert: SlurmGpuCheckClockAhead
        expr: atf_run_timestamp_seconds - time() > 3600
        labels: {severity: warning}
        annotations:
          summary: "The last GPU check of {{ $labels.cluster }} is dated in the future."

      # atf removes a file that it cannot replace, as on a full disk.
      - alert: SlurmGpuCheckMissing
        expr: >-
          (max_over_time(atf_run_timestamp_seconds[2d]) unless atf_run_timestamp_seconds)
          or absent(atf_run_timestamp_seconds)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The metrics of a GPU check are gone."

      - alert: SlurmGpuWrong
        expr: atf_gpus{mark="wrong"} > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} has {{ $value }} GPUs that are handed out wrongly."

      - alert: SlurmGpuNodeOut
        expr: atf_node_out{acknowledged="no"} == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} takes no jobs, and site.toml does not list it under [out]."

      # A GPU that was never right has the time 0. --atf-max-age knows how long that has been so.
      - alert: SlurmGpuUnchecked
        expr: >-
          count without (gpu) (time() - (atf_gpu_last_right_timestamp_seconds > 0) > 7 * 86400)
          unless ignoring (acknowledged) atf_node_out{acknowledged="yes"}
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.node }} has {{ $value }} GPUs that were last right over a week ago."
