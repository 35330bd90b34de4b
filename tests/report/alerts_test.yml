# For `promtool test rules`. Time begins at 0.
rule_files: [../../monitoring/alerts.yml]
evaluation_interval: 5m
tests:
  - name: a night that passed, and then no more
    interval: 5m
    input_series:
      - {series: 'atf_run_timestamp_seconds{cluster="a"}', values: 60+0x400}
      - {series: 'atf_verdict{cluster="a",verdict="passed"}', values: 1+0x400}
      - {series: 'atf_verdict{cluster="a",verdict="failed"}', values: 0+0x400}
      - {series: 'atf_verdict{cluster="a",verdict="incomplete"}', values: 0+0x400}
      - {series: 'atf_gpus{cluster="a",node="n1",mark="wrong"}', values: 0+0x400}
      - {series: 'atf_node_out{cluster="a",node="n1",acknowledged="yes"}', values: 1+0x400}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 25h, exp_samples: []}
      - expr: count by (alertname) (ALERTS)
        eval_time: 27h
        exp_samples: [{labels: '{alertname="SlurmGpuCheckStale"}', value: 1}]

  - name: each fault has its alert
    interval: 5m
    input_series:
      - {series: 'atf_run_timestamp_seconds{cluster="a"}', values: 9000000+0x2200}
      - {series: 'atf_run_timestamp_seconds{cluster="a",partition="b"}', values: 60+0x2100 stale}
      - {series: 'atf_verdict{cluster="a",verdict="failed"}', values: 1+0x2200}
      - {series: 'atf_verdict{cluster="c",verdict="nothing was checked"}', values: 1+0x2200}
      - {series: 'atf_gpus{cluster="a",node="n1",mark="wrong"}', values: 2+0x2200}
      - {series: 'atf_node_out{cluster="a",node="n1",acknowledged="no"}', values: 1+0x2200}
      - {series: 'atf_node_out{cluster="a",node="n2",acknowledged="yes"}', values: 1+0x2200}
      - {series: 'atf_gpu_last_right_timestamp_seconds{cluster="a",node="n1",gpu="0"}', values: 60+0x2200}
      - {series: 'atf_gpu_last_right_timestamp_seconds{cluster="a",node="n2",gpu="0"}', values: 60+0x2200}
      - {series: 'atf_gpu_last_right_timestamp_seconds{cluster="a",node="n3",gpu="0"}', values: 0+0x2200}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 180h
        exp_samples:
          - {labels: '{alertname="SlurmGpuCheckFailed"}', value: 1}
          - {labels: '{alertname="SlurmGpuCheckIncomplete"}', value: 1}
          - {labels: '{alertname="SlurmGpuCheckClockAhead"}', value: 1}
          - {labels: '{alertname="SlurmGpuCheckMissing"}', value: 1}
          - {labels: '{alertname="SlurmGpuWrong"}', value: 1}
          - {labels: '{alertname="SlurmGpuNodeOut"}', value: 1}
          - {labels: '{alertname="SlurmGpuUnchecked"}', value: 1}
