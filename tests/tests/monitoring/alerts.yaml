# Cases for `promtool test rules`. Every alert needs one in which it fires and one in which it does not.
rule_files: [../../../helm/tidemark/rules/tidemark.yaml]
evaluation_interval: 1m
tests:
  - name: nothing was ever scraped
    interval: 1m
    input_series: []
    alert_rule_test:
      - {eval_time: 9m, alertname: TidemarkAbsent, exp_alerts: []}
      - eval_time: 10m
        alertname: TidemarkAbsent
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No Tidemark process is being scraped.
              runbook_url: docs/runbook.md#tidemarkabsent
    promql_expr_test:
      - eval_time: 10m
        expr: count(ALERTS)
        exp_samples: [{labels: '{}', value: 1}]

  - name: an idle pipeline that has lost a leader and a second sink raises nothing
    interval: 1m
    input_series:
      - {series: 'tidemark_build_info{pipeline="shop", instance="b"}', values: 1x60}
      - {series: 'tidemark_stage_ready{pipeline="shop", stage="producer", instance="a"}', values: 1x9 stale}
      - {series: 'tidemark_stage_ready{pipeline="shop", stage="producer", instance="b"}', values: 1x60}
      - {series: 'tidemark_stage_ready{pipeline="shop", stage="sink", instance="c"}', values: 1x60}
      - {series: 'tidemark_stage_ready{pipeline="shop", stage="sink", instance="d"}', values: 1x9 stale}
      - {series: 'tidemark_caught_up_timestamp_seconds{pipeline="shop", stage="producer", instance="a"}', values: 0+60x9 stale}
      - {series: 'tidemark_caught_up_timestamp_seconds{pipeline="shop", stage="producer", instance="b"}', values: _x10 600+60x50}
      - {series: 'tidemark_caught_up_timestamp_seconds{pipeline="shop", stage="sink", instance="c"}', values: 0+60x60}
      - {series: 'tidemark_caught_up_timestamp_seconds{pipeline="shop", stage="sink", instance="d"}', values: 0+60x9 stale}
    alert_rule_test:
      - {eval_time: 1h, alertname: TidemarkAbsent, exp_alerts: []}
      - {eval_time: 1h, alertname: TidemarkProducerDown, exp_alerts: []}
      - {eval_time: 1h, alertname: TidemarkSinkDown, exp_alerts: []}
      - {eval_time: 1h, alertname: TidemarkReconcilerDown, exp_alerts: []}
      - {eval_time: 1h, alertname: TidemarkSearchDown, exp_alerts: []}
      - {eval_time: 1h, alertname: TidemarkLagging, exp_alerts: []}
      - {eval_time: 1h, alertname: TidemarkStale, exp_alerts: []}
      - {eval_time: 1h, alertname: TidemarkLagUnknown, exp_alerts: []}
    promql_expr_test:
      - eval_time: 1h
        expr: sum(pipeline:tidemark_lag_seconds:max)
        exp_samples: [{labels: '{}', value: 0}]
      - eval_time: 1h
        expr: ALERTS
        exp_samples: []

  - name: a standby that once led does not age the pipeline
    interval: 1m
    input_series:
      - {series: 'tidemark_caught_up_timestamp_seconds{pipeline="shop", stage="producer", instance="a"}', values: 0x30}
      - {series: 'tidemark_caught_up_timestamp_seconds{pipeline="shop", stage="producer", instance="b"}', values: 0+60x30}
      - {series: 'tidemark_caught_up_timestamp_seconds{pipeline="shop", stage="sink", instance="c"}', values: 0+60x30}
    alert_rule_test:
      - {eval_time: 30m, alertname: TidemarkLagging, exp_alerts: []}
    promql_expr_test:
      - eval_time: 30m
        expr: sum(pipeline:tidemark_lag_seconds:max)
        exp_samples: [{labels: '{}', value: 0}]

  - name: the producer dies
    interval: 1m
    input_series:
      - {series: 'tidemark_build_info{pipeline="shop", instance="c"}', values: 1x60}
      - {series: 'tidemark_stage_ready{pipeline="shop", stage="producer", instance="a"}', values: 1x10 stale}
      - {series: 'tidemark_stage_ready{pipeline="shop", stage="sink", instance="c"}', values: 1x60}
      - {series: 'tidemark_caught_up_timestamp_seconds{pipeline="shop", stage="producer", instance="a"}', values: 0+60x10 stale}
      - {series: 'tidemark_caught_up_timestamp_seconds{pipeline="shop", stage="sink", instance="c"}', values: 0+60x60}
    alert_rule_test:
      - {eval_time: 15m, alertname: TidemarkProducerDown, exp_alerts: []}
      - eval_time: 16m
        alertname: TidemarkProducerDown
        exp_alerts:
          - exp_labels: {severity: critical, pipeline: shop}
            exp_annotations:
              summary: shop has no producer.
              runbook_url: docs/runbook.md#tidemarkproducerdown
      - {eval_time: 16m, alertname: TidemarkSinkDown, exp_alerts: []}
      - {eval_time: 16m, alertname: TidemarkLagging, exp_alerts: []}
      - eval_time: 20m
        alertname: TidemarkLagging
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop, stage: producer}
            exp_annotations:
              summary: The producer of shop is 10m 0s behind.
              runbook_url: docs/runbook.md#tidemarklagging
      - {eval_time: 30m, alertname: TidemarkStale, exp_alerts: []}
      - eval_time: 40m
        alertname: TidemarkStale
        exp_alerts:
          - exp_labels: {severity: critical, pipeline: shop}
            exp_annotations:
              summary: The copy of shop is 30m 0s old.
              runbook_url: docs/runbook.md#tidemarkstale

  - name: the sink lives but is stuck
    interval: 1m
    input_series:
      - {series: 'tidemark_caught_up_timestamp_seconds{pipeline="shop", stage="producer", instance="a"}', values: 0+60x30}
      - {series: 'tidemark_caught_up_timestamp_seconds{pipeline="shop", stage="sink", instance="c"}', values: 0+60x10 600x19}
    alert_rule_test:
      - eval_time: 20m
        alertname: TidemarkLagging
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop, stage: sink}
            exp_annotations:
              summary: The sink of shop is 10m 0s behind.
              runbook_url: docs/runbook.md#tidemarklagging
    promql_expr_test:
      - eval_time: 30m
        expr: sum(pipeline:tidemark_lag_seconds:max)
        exp_samples: [{labels: '{}', value: 1200}]

  - name: everything dies
    interval: 1m
    input_series:
      - {series: 'tidemark_build_info{pipeline="shop", instance="a"}', values: 1x10 stale}
      - {series: 'tidemark_stage_ready{pipeline="shop", stage="reconciler"}', values: 1x10 stale}
      - {series: 'tidemark_stage_ready{pipeline="shop", stage="search"}', values: 1x10 stale}
      - {series: 'tidemark_caught_up_timestamp_seconds{pipeline="shop", stage="producer", instance="a"}', values: 0+60x10 stale}
      - {series: 'tidemark_caught_up_timestamp_seconds{pipeline="shop", stage="sink", instance="c"}', values: 0+60x10 stale}
    alert_rule_test:
      - eval_time: 16m
        alertname: TidemarkSinkDown
        exp_alerts:
          - exp_labels: {severity: critical, pipeline: shop}
            exp_annotations:
              summary: shop has no sink.
              runbook_url: docs/runbook.md#tidemarksinkdown
      - eval_time: 16m
        alertname: TidemarkSearchDown
        exp_alerts:
          - exp_labels: {severity: critical, pipeline: shop}
            exp_annotations:
              summary: shop has lost its search server.
              runbook_url: docs/runbook.md#tidemarksearchdown
      - {eval_time: 25m, alertname: TidemarkReconcilerDown, exp_alerts: []}
      - eval_time: 26m
        alertname: TidemarkReconcilerDown
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop}
            exp_annotations:
              summary: shop has lost its reconciler.
              runbook_url: docs/runbook.md#tidemarkreconcilerdown
      - eval_time: 26m
        alertname: TidemarkAbsent
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No Tidemark process is being scraped.
              runbook_url: docs/runbook.md#tidemarkabsent
    promql_expr_test:
      - eval_time: 1h
        expr: sum(pipeline:tidemark_lag_seconds:max)
        exp_samples: [{labels: '{}', value: 3000}]

  - name: a pipeline does not cover for its namesake in another namespace
    interval: 1m
    input_series:
      - {series: 'tidemark_build_info{pipeline="shop", namespace="live"}', values: 1x10}
      - {series: 'tidemark_stage_ready{pipeline="shop", namespace="live", stage="producer"}', values: 1x10}
      - {series: 'tidemark_build_info{pipeline="shop", namespace="trial"}', values: 1x10}
      - {series: 'tidemark_stage_ready{pipeline="shop", namespace="trial", stage="sink"}', values: 1x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: TidemarkSinkDown
        exp_alerts:
          - exp_labels: {severity: critical, pipeline: shop, namespace: live}
            exp_annotations:
              summary: shop has no sink.
              runbook_url: docs/runbook.md#tidemarksinkdown

  - name: a sink that never got anywhere leaves the lag unknown
    interval: 1m
    input_series:
      - {series: 'tidemark_stage_ready{pipeline="shop", stage="producer", instance="a"}', values: 1x20}
      - {series: 'tidemark_stage_ready{pipeline="shop", stage="sink", instance="c"}', values: 0x20}
      - {series: 'tidemark_caught_up_timestamp_seconds{pipeline="shop", stage="producer", instance="a"}', values: 0+60x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: TidemarkLagUnknown
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop, stage: sink}
            exp_annotations:
              summary: The sink of shop runs, but has made no progress.
              runbook_url: docs/runbook.md#tidemarklagunknown
    promql_expr_test:
      - eval_time: 15m
        expr: sum(pipeline:tidemark_lag_seconds:max)
        exp_samples: []

  - name: two producers fail by turns, and a sink fails once
    interval: 1m
    input_series:
      - {series: 'tidemark_stage_failing{pipeline="shop", stage="producer", instance="a", cause="kafka"}', values: 1 0 1 0 1 0 1 0 1 0 1}
      - {series: 'tidemark_stage_failing{pipeline="shop", stage="producer", instance="b", cause="kafka"}', values: 0 1 0 1 0 1 0 1 0 1 0}
      - {series: 'tidemark_stage_failing{pipeline="shop", stage="sink", instance="c", cause="clickhouse"}', values: 0x5 1 0x3}
    alert_rule_test:
      - {eval_time: 4m, alertname: TidemarkStageFailing, exp_alerts: []}
      - eval_time: 10m
        alertname: TidemarkStageFailing
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop, stage: producer, cause: kafka}
            exp_annotations:
              summary: "A producer of shop keeps failing (cause: kafka)."
              runbook_url: docs/runbook.md#tidemarkstagefailing

  - name: the outbox fills, and one that is adopted has no limit
    interval: 1m
    input_series:
      - {series: 'tidemark_outbox_bytes{pipeline="shop"}', values: 10x4 75x10 10x5}
      - {series: 'tidemark_outbox_limit_bytes{pipeline="shop"}', values: 100x20}
      - {series: 'tidemark_outbox_bytes{pipeline="chat"}', values: 75x20}
      - {series: 'tidemark_outbox_limit_bytes{pipeline="chat"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: TidemarkOutboxFilling, exp_alerts: []}
      - eval_time: 10m
        alertname: TidemarkOutboxFilling
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop}
            exp_annotations:
              summary: The outbox of shop is at 75% of its limit.
              runbook_url: docs/runbook.md#tidemarkoutboxfilling

  - name: reclaiming keeps failing
    interval: 1m
    input_series:
      - {series: 'tidemark_reclaim_due_timestamp_seconds{pipeline="shop", stream="orders"}', values: 30x400}
    alert_rule_test:
      - {eval_time: 6h, alertname: TidemarkReclaimOverdue, exp_alerts: []}
      - eval_time: 6h2m
        alertname: TidemarkReclaimOverdue
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop, stream: orders}
            exp_annotations:
              summary: Deleted values of shop.orders were due to be removed six hours ago.
              runbook_url: docs/runbook.md#tidemarkreclaimoverdue

  - name: a transaction stays open
    interval: 1m
    input_series:
      - {series: 'tidemark_gap_age_seconds{pipeline="shop", instance="a"}', values: 0+60x5 0x5}
      - {series: 'tidemark_gap_age_seconds{pipeline="shop", instance="b"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 2m, alertname: TidemarkGapOpen, exp_alerts: []}
      - eval_time: 3m
        alertname: TidemarkGapOpen
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop}
            exp_annotations:
              summary: An open transaction has held shop up for 3m 0s.
              runbook_url: docs/runbook.md#tidemarkgapopen
      - {eval_time: 6m, alertname: TidemarkGapOpen, exp_alerts: []}

  - name: two sinks report the same holes and parked records
    interval: 1m
    input_series:
      - {series: 'tidemark_holes{pipeline="shop", stream="orders", instance="c"}', values: 1x20 0}
      - {series: 'tidemark_holes{pipeline="shop", stream="orders", instance="d"}', values: 1x20 0}
      - {series: 'tidemark_parked_records{pipeline="shop", stream="orders", instance="c"}', values: 3x20 0}
      - {series: 'tidemark_parked_records{pipeline="shop", stream="orders", instance="d"}', values: 3x20 0}
    alert_rule_test:
      - {eval_time: 14m, alertname: TidemarkHoles, exp_alerts: []}
      - eval_time: 15m
        alertname: TidemarkHoles
        exp_alerts:
          - exp_labels: {severity: critical, pipeline: shop, stream: orders}
            exp_annotations:
              summary: shop.orders lacks events that Kafka no longer held.
              runbook_url: docs/runbook.md#tidemarkholes
      - {eval_time: 21m, alertname: TidemarkHoles, exp_alerts: []}
      - eval_time: 5m
        alertname: TidemarkParked
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop, stream: orders}
            exp_annotations:
              summary: "shop.orders has parked records: 3."
              runbook_url: docs/runbook.md#tidemarkparked
      - {eval_time: 21m, alertname: TidemarkParked, exp_alerts: []}

  - name: a table stays locked
    interval: 1m
    input_series:
      - {series: 'tidemark_suspended_since_timestamp_seconds{pipeline="shop", stream="orders", stage="producer", cause="locked", blocker="pid 7"}', values: _ 60x9 stale}
    alert_rule_test:
      - {eval_time: 6m, alertname: TidemarkStreamSuspended, exp_alerts: []}
      - eval_time: 7m
        alertname: TidemarkStreamSuspended
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop, stream: orders, stage: producer, cause: locked, blocker: pid 7}
            exp_annotations:
              summary: "shop.orders is suspended since 1970-01-01 00:01:00 +0000 UTC: locked, by pid 7."
              runbook_url: docs/runbook.md#tidemarkstreamsuspended
      - {eval_time: 12m, alertname: TidemarkStreamSuspended, exp_alerts: []}

  - name: a load fails, and a resync waits
    interval: 1m
    input_series:
      - {series: 'tidemark_loads{pipeline="shop", stream="orders", state="running"}', values: 1x10 0x60}
      - {series: 'tidemark_loads{pipeline="shop", stream="orders", state="failed"}', values: 0x10 1x60}
      - {series: 'tidemark_resyncs_owed{pipeline="shop", stream="orders"}', values: 1x65 0}
    alert_rule_test:
      - {eval_time: 10m, alertname: TidemarkLoadFailed, exp_alerts: []}
      - eval_time: 16m
        alertname: TidemarkLoadFailed
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop, stream: orders}
            exp_annotations:
              summary: A load of shop.orders has failed.
              runbook_url: docs/runbook.md#tidemarkloadfailed
      - {eval_time: 59m, alertname: TidemarkResyncOwed, exp_alerts: []}
      - eval_time: 1h
        alertname: TidemarkResyncOwed
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop, stream: orders}
            exp_annotations:
              summary: shop.orders has yet to follow a change that fired no trigger.
              runbook_url: docs/runbook.md#tidemarkresyncowed
      - {eval_time: 66m, alertname: TidemarkResyncOwed, exp_alerts: []}

  - name: one sink is cut off from ClickHouse, and later a trigger is disabled
    interval: 1m
    input_series:
      - {series: 'tidemark_verdict{pipeline="shop", stream="orders", verdict="not_whole", instance="a"}', values: 1x50}
      - {series: 'tidemark_verdict{pipeline="shop", stream="orders", verdict="not_whole", instance="b"}', values: 0x20 1x20 0x9}
      - {series: 'tidemark_verdict{pipeline="shop", stream="notes", verdict="behind", instance="a"}', values: 1x50}
    alert_rule_test:
      - {eval_time: 35m, alertname: TidemarkNotWhole, exp_alerts: []}
      - eval_time: 37m
        alertname: TidemarkNotWhole
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop, stream: orders}
            exp_annotations:
              summary: The copy of shop.orders is not whole.
              runbook_url: docs/runbook.md#tidemarknotwhole
      - {eval_time: 43m, alertname: TidemarkNotWhole, exp_alerts: []}

  - name: a producer finds lost history before its first scrape, and is then replaced
    interval: 1m
    input_series:
      - {series: 'tidemark_last_incident_timestamp_seconds{pipeline="shop", instance="a"}', values: _x10 590x4 stale}
      - {series: 'tidemark_last_incident_timestamp_seconds{pipeline="shop", instance="b"}', values: 0x80}
    alert_rule_test:
      - {eval_time: 9m, alertname: TidemarkHistoryLost, exp_alerts: []}
      - eval_time: 30m
        alertname: TidemarkHistoryLost
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop}
            exp_annotations:
              summary: PostgreSQL or Kafka has lost history of shop.
              runbook_url: docs/runbook.md#tidemarkhistorylost
      - {eval_time: 70m, alertname: TidemarkHistoryLost, exp_alerts: []}

  - name: drift is found, is left unmended, and then trips the brake
    interval: 1m
    input_series:
      - {series: 'tidemark_differences_total{pipeline="shop", stream="orders", kind="stale"}', values: 0x5 4x80}
      - {series: 'tidemark_drift_unmended{pipeline="shop", stream="orders"}', values: 0x5 1x80}
      - {series: 'tidemark_reconciler_braked{pipeline="shop", stream="orders"}', values: 0x49 1x30}
    alert_rule_test:
      - {eval_time: 5m, alertname: TidemarkDriftFound, exp_alerts: []}
      - eval_time: 6m
        alertname: TidemarkDriftFound
        exp_alerts:
          - exp_labels: {severity: info, pipeline: shop, stream: orders}
            exp_annotations:
              summary: The reconciler found rows of shop.orders that differed.
              runbook_url: docs/runbook.md#tidemarkdriftfound
      - {eval_time: 70m, alertname: TidemarkDriftFound, exp_alerts: []}
      - {eval_time: 35m, alertname: TidemarkDriftUnmended, exp_alerts: []}
      - eval_time: 36m
        alertname: TidemarkDriftUnmended
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop, stream: orders}
            exp_annotations:
              summary: Rows of shop.orders differ, and were not repaired.
              runbook_url: docs/runbook.md#tidemarkdriftunmended
      - {eval_time: 49m, alertname: TidemarkBraked, exp_alerts: []}
      - eval_time: 51m
        alertname: TidemarkBraked
        exp_alerts:
          - exp_labels: {severity: critical, pipeline: shop, stream: orders}
            exp_annotations:
              summary: The reconciler has stopped rather than delete much of shop.orders.
              runbook_url: docs/runbook.md#tidemarkbraked
      - {eval_time: 51m, alertname: TidemarkDriftUnmended, exp_alerts: []}

  - name: the reconciler dies after a clean pass
    interval: 1m
    input_series:
      - {series: 'tidemark_clean_pass_timestamp_seconds{pipeline="shop", stream="orders"}', values: 60x10 stale}
      - {series: 'tidemark_full_pass_interval_seconds{pipeline="shop"}', values: 3600x10 stale}
    alert_rule_test:
      - {eval_time: 7h, alertname: TidemarkNotVerified, exp_alerts: []}
      - eval_time: 7h5m
        alertname: TidemarkNotVerified
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop, stream: orders}
            exp_annotations:
              summary: A clean pass over shop.orders is six hours overdue.
              runbook_url: docs/runbook.md#tidemarknotverified

  - name: one stream never has a clean pass, one has them, and one is removed
    interval: 1m
    input_series:
      - {series: 'tidemark_clean_pass_timestamp_seconds{pipeline="shop", stream="orders"}', values: 0x500}
      - {series: 'tidemark_clean_pass_timestamp_seconds{pipeline="shop", stream="users"}', values: 60+60x500}
      - {series: 'tidemark_clean_pass_timestamp_seconds{pipeline="shop", stream="gone"}', values: 60x10 stale}
      - {series: 'tidemark_full_pass_interval_seconds{pipeline="shop"}', values: 600x500}
    alert_rule_test:
      - {eval_time: 5h, alertname: TidemarkNotVerified, exp_alerts: []}
      - eval_time: 6h20m
        alertname: TidemarkNotVerified
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop, stream: orders}
            exp_annotations:
              summary: A clean pass over shop.orders is six hours overdue.
              runbook_url: docs/runbook.md#tidemarknotverified

  - name: search is refused, fails, degrades and slows down
    interval: 1m
    input_series:
      - {series: 'tidemark_search_requests_total{pipeline="shop", status="200"}', values: 0+60x50}
      - {series: 'tidemark_search_requests_total{pipeline="shop", status="400"}', values: 0+60x50}
      - {series: 'tidemark_search_requests_total{pipeline="shop", status="503"}', values: 0x19 0+40x30}
      - {series: 'tidemark_search_degraded_total{pipeline="shop", stream="orders", missing="pin"}', values: 0+60x50}
      - {series: 'tidemark_search_degraded_total{pipeline="shop", stream="orders", missing="vector"}', values: 0x19 0+6x30}
      - {series: 'tidemark_search_duration_seconds_bucket{pipeline="shop", le="0.512"}', values: 0+60x19 1200x30}
      - {series: 'tidemark_search_duration_seconds_bucket{pipeline="shop", le="2.048"}', values: 0+60x50}
      - {series: 'tidemark_search_duration_seconds_bucket{pipeline="shop", le="+Inf"}', values: 0+60x50}
    alert_rule_test:
      - {eval_time: 20m, alertname: TidemarkSearchErrors, exp_alerts: []}
      - {eval_time: 20m, alertname: TidemarkSearchDegraded, exp_alerts: []}
      - {eval_time: 20m, alertname: TidemarkSearchSlow, exp_alerts: []}
      - eval_time: 40m
        alertname: TidemarkSearchErrors
        exp_alerts:
          - exp_labels: {severity: critical, pipeline: shop}
            exp_annotations:
              summary: 25% of the requests to search shop fail.
              runbook_url: docs/runbook.md#tidemarksearcherrors
      - eval_time: 40m
        alertname: TidemarkSearchDegraded
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop, stream: orders, missing: vector}
            exp_annotations:
              summary: Searches of shop.orders are answered without their vector arm.
              runbook_url: docs/runbook.md#tidemarksearchdegraded
      - eval_time: 40m
        alertname: TidemarkSearchSlow
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop}
            exp_annotations:
              summary: One in twenty requests to search shop takes over a second.
              runbook_url: docs/runbook.md#tidemarksearchslow
