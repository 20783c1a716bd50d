# How long the rules remember a dead process. These are apart from alerts.yaml for their coarser interval.
rule_files: [../../../helm/tidemark/rules/tidemark.yaml]
evaluation_interval: 1h
tests:
  - interval: 1h
    input_series:
      - {series: 'tidemark_build_info{pipeline="shop"}', values: 1 stale}
      - {series: 'tidemark_stage_ready{pipeline="shop", stage="search"}', values: 1 stale}
      - {series: 'tidemark_caught_up_timestamp_seconds{pipeline="shop", stage="producer"}', values: 0 stale}
      - {series: 'tidemark_caught_up_timestamp_seconds{pipeline="shop", stage="sink"}', values: 0 stale}
    promql_expr_test:
      - eval_time: 6d
        expr: sum(pipeline:tidemark_lag_seconds:max)
        exp_samples: [{labels: '{}', value: 518400}]
      - eval_time: 23h
        expr: count(ALERTS{alertname="TidemarkSearchDown"})
        exp_samples: [{labels: '{}', value: 1}]
      - eval_time: 25h
        expr: count(ALERTS{alertname="TidemarkSearchDown"})
        exp_samples: []
      - eval_time: 8d
        expr: count by (alertname) (ALERTS)
        exp_samples: [{labels: '{alertname="TidemarkAbsent"}', value: 1}]
