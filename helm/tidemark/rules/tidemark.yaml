# Tidemark's recording rules and alerts. As it stands, this file covers every pipeline that Prometheus scrapes.
#
# Each process labels its series with `pipeline`, the name in tidemark.toml, so a scrape needs no relabelling and must
# not set `pipeline`, `stage` or `stream`. It must include processes that are not ready. `namespace` is optional.
#
# The chart makes two plain replacements in the text, and does not run it through `tpl`:
#
#   pipeline=~".+"    becomes  namespace="NAMESPACE", pipeline="NAME". Every selector has it. Releases then do not
#                     record or alert for each other, and TidemarkAbsent names its pipeline.
#   docs/runbook.md   gets the address of the docs in front.
#
# Seven days is how long a dead process is remembered, and so how long its lag keeps rising.
groups:
  - name: tidemark
    rules:
      # A live process is as far behind as it was when scraped, and a dead one falls behind with the clock. Each of
      # them tells a truth about the whole stage, so the freshest counts.
      - record: pipeline_stage:tidemark_lag_seconds:min
        expr: |
          clamp_min(min by (namespace, pipeline, stage) (
            timestamp(tidemark_caught_up_timestamp_seconds{pipeline=~".+"}) - tidemark_caught_up_timestamp_seconds{pipeline=~".+"}
            or time() - last_over_time(tidemark_caught_up_timestamp_seconds{pipeline=~".+"}[7d])
          ), 0)

      # Unknown until both the producer and a sink have been heard from.
      - record: pipeline:tidemark_lag_seconds:max
        expr: |
          max by (namespace, pipeline) (pipeline_stage:tidemark_lag_seconds:min{pipeline=~".+"})
          and count by (namespace, pipeline) (pipeline_stage:tidemark_lag_seconds:min{pipeline=~".+"}) == 2

      # The past counts only while no reconciler reports, or a stream that was removed would go on ageing.
      - record: pipeline_stream:tidemark_clean_pass_timestamp_seconds:max
        expr: |
          max by (namespace, pipeline, stream) (
            tidemark_clean_pass_timestamp_seconds{pipeline=~".+"}
            or last_over_time(tidemark_clean_pass_timestamp_seconds{pipeline=~".+"}[7d])
            unless on (namespace, pipeline) tidemark_clean_pass_timestamp_seconds{pipeline=~".+"}
          )

      - record: pipeline_stage:tidemark_processes:count
        expr: count by (namespace, pipeline, stage) (tidemark_stage_ready{pipeline=~".+"})

      - alert: TidemarkAbsent
        expr: absent(tidemark_build_info{pipeline=~".+"})
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No Tidemark process is being scraped{{ with $labels.pipeline }} for {{ . }}{{ end }}.
          runbook_url: docs/runbook.md#tidemarkabsent

      - alert: TidemarkProducerDown
        expr: |
          group by (namespace, pipeline) (last_over_time(tidemark_build_info{pipeline=~".+"}[7d]))
          unless on (namespace, pipeline) pipeline_stage:tidemark_processes:count{pipeline=~".+", stage="producer"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} has no producer."
          runbook_url: docs/runbook.md#tidemarkproducerdown

      - alert: TidemarkSinkDown
        expr: |
          group by (namespace, pipeline) (last_over_time(tidemark_build_info{pipeline=~".+"}[7d]))
          unless on (namespace, pipeline) pipeline_stage:tidemark_processes:count{pipeline=~".+", stage="sink"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} has no sink."
          runbook_url: docs/runbook.md#tidemarksinkdown

      # These two stages are optional, so they are missed for a day after they were last seen.
      - alert: TidemarkReconcilerDown
        expr: |
          group by (namespace, pipeline) (last_over_time(tidemark_stage_ready{pipeline=~".+", stage="reconciler"}[1d]))
          unless on (namespace, pipeline) pipeline_stage:tidemark_processes:count{pipeline=~".+", stage="reconciler"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} has lost its reconciler."
          runbook_url: docs/runbook.md#tidemarkreconcilerdown

      - alert: TidemarkSearchDown
        expr: |
          group by (namespace, pipeline) (last_over_time(tidemark_stage_ready{pipeline=~".+", stage="search"}[1d]))
          unless on (namespace, pipeline) pipeline_stage:tidemark_processes:count{pipeline=~".+", stage="search"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} has lost its search server."
          runbook_url: docs/runbook.md#tidemarksearchdown

      # An average, because two producers that both fail take turns, and each is well while it stands by.
      - alert: TidemarkStageFailing
        expr: |
          max by (namespace, pipeline, stage, cause) (
            avg_over_time(tidemark_stage_failing{pipeline=~".+"}[5m]) and tidemark_stage_failing{pipeline=~".+"}
          ) > 0.3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.stage }} of {{ $labels.pipeline }} keeps failing (cause: {{ $labels.cause }})."
          runbook_url: docs/runbook.md#tidemarkstagefailing

      - alert: TidemarkLagging
        expr: pipeline_stage:tidemark_lag_seconds:min{pipeline=~".+"} > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.stage }} of {{ $labels.pipeline }} is {{ $value | humanizeDuration }} behind.
          runbook_url: docs/runbook.md#tidemarklagging

      - alert: TidemarkStale
        expr: pipeline:tidemark_lag_seconds:max{pipeline=~".+"} > 900
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The copy of {{ $labels.pipeline }} is {{ $value | humanizeDuration }} old.
          runbook_url: docs/runbook.md#tidemarkstale

      # A process that runs and has never got anywhere has no lag to compare.
      - alert: TidemarkLagUnknown
        expr: |
          pipeline_stage:tidemark_processes:count{pipeline=~".+", stage=~"producer|sink"}
          unless pipeline_stage:tidemark_lag_seconds:min{pipeline=~".+"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.stage }} of {{ $labels.pipeline }} runs, but has made no progress.
          runbook_url: docs/runbook.md#tidemarklagunknown

      - alert: TidemarkGapOpen
        expr: max by (namespace, pipeline) (tidemark_gap_age_seconds{pipeline=~".+"}) > 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: An open transaction has held {{ $labels.pipeline }} up for {{ $value | humanizeDuration }}.
          runbook_url: docs/runbook.md#tidemarkgapopen

      # By its age and not with `for`, which would begin again with each new blocker.
      - alert: TidemarkStreamSuspended
        expr: |
          min by (namespace, pipeline, stream, stage, cause, blocker) (tidemark_suspended_since_timestamp_seconds{pipeline=~".+"})
          < time() - 300
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.pipeline }}.{{ $labels.stream }} is suspended since {{ $value | humanizeTimestamp }}:
            {{ $labels.cause }}{{ with $labels.blocker }}, by {{ . }}{{ end }}.
          runbook_url: docs/runbook.md#tidemarkstreamsuspended

      - alert: TidemarkOutboxFilling
        expr: |
          max by (namespace, pipeline) (tidemark_outbox_bytes{pipeline=~".+"} / (tidemark_outbox_limit_bytes{pipeline=~".+"} > 0)) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The outbox of {{ $labels.pipeline }} is at {{ $value | humanizePercentage }} of its limit.
          runbook_url: docs/runbook.md#tidemarkoutboxfilling

      - alert: TidemarkHoles
        expr: max by (namespace, pipeline, stream) (tidemark_holes{pipeline=~".+"}) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }}.{{ $labels.stream }} lacks events that Kafka no longer held."
          runbook_url: docs/runbook.md#tidemarkholes

      - alert: TidemarkParked
        expr: max by (namespace, pipeline, stream) (tidemark_parked_records{pipeline=~".+"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }}.{{ $labels.stream }} has parked records: {{ $value }}."
          runbook_url: docs/runbook.md#tidemarkparked

      - alert: TidemarkLoadFailed
        expr: max by (namespace, pipeline, stream) (tidemark_loads{pipeline=~".+", state="failed"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A load of {{ $labels.pipeline }}.{{ $labels.stream }} has failed.
          runbook_url: docs/runbook.md#tidemarkloadfailed

      - alert: TidemarkResyncOwed
        expr: max by (namespace, pipeline, stream) (tidemark_resyncs_owed{pipeline=~".+"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }}.{{ $labels.stream }} has yet to follow a change that fired no trigger."
          runbook_url: docs/runbook.md#tidemarkresyncowed

      # The lowest, because a sink that cannot read ClickHouse says so of every stream.
      - alert: TidemarkNotWhole
        expr: min by (namespace, pipeline, stream) (tidemark_verdict{pipeline=~".+", verdict="not_whole"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The copy of {{ $labels.pipeline }}.{{ $labels.stream }} is not whole.
          runbook_url: docs/runbook.md#tidemarknotwhole

      # A timestamp and not the counter: a producer finds this as it starts, before it has been scraped at 0.
      - alert: TidemarkHistoryLost
        expr: time() - max by (namespace, pipeline) (max_over_time(tidemark_last_incident_timestamp_seconds{pipeline=~".+"}[1h]) > 0) < 3600
        labels: {severity: warning}
        annotations:
          summary: PostgreSQL or Kafka has lost history of {{ $labels.pipeline }}.
          runbook_url: docs/runbook.md#tidemarkhistorylost

      - alert: TidemarkDriftFound
        expr: sum by (namespace, pipeline, stream) (increase(tidemark_differences_total{pipeline=~".+"}[1h])) > 0
        labels: {severity: info}
        annotations:
          summary: The reconciler found rows of {{ $labels.pipeline }}.{{ $labels.stream }} that differed.
          runbook_url: docs/runbook.md#tidemarkdriftfound

      - alert: TidemarkDriftUnmended
        expr: |
          max by (namespace, pipeline, stream) (tidemark_drift_unmended{pipeline=~".+"}) > 0
          unless max by (namespace, pipeline, stream) (tidemark_reconciler_braked{pipeline=~".+"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Rows of {{ $labels.pipeline }}.{{ $labels.stream }} differ, and were not repaired.
          runbook_url: docs/runbook.md#tidemarkdriftunmended

      - alert: TidemarkBraked
        expr: max by (namespace, pipeline, stream) (tidemark_reconciler_braked{pipeline=~".+"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The reconciler has stopped rather than delete much of {{ $labels.pipeline }}.{{ $labels.stream }}.
          runbook_url: docs/runbook.md#tidemarkbraked

      # A pass is due after the interval, and then has six hours. A stream that never had one is due from the start.
      - alert: TidemarkNotVerified
        expr: |
          time() - pipeline_stream:tidemark_clean_pass_timestamp_seconds:max{pipeline=~".+"} > on (namespace, pipeline) group_left
          max by (namespace, pipeline) (
            tidemark_full_pass_interval_seconds{pipeline=~".+"}
            or on (namespace, pipeline) last_over_time(tidemark_full_pass_interval_seconds{pipeline=~".+"}[7d])
          )
          or pipeline_stream:tidemark_clean_pass_timestamp_seconds:max{pipeline=~".+"} == 0
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: A clean pass over {{ $labels.pipeline }}.{{ $labels.stream }} is six hours overdue.
          runbook_url: docs/runbook.md#tidemarknotverified

      - alert: TidemarkReclaimOverdue
        expr: time() > max by (namespace, pipeline, stream) (tidemark_reclaim_due_timestamp_seconds{pipeline=~".+"})
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: Deleted values of {{ $labels.pipeline }}.{{ $labels.stream }} were due to be removed six hours ago.
          runbook_url: docs/runbook.md#tidemarkreclaimoverdue

      - alert: TidemarkSearchErrors
        expr: |
          sum by (namespace, pipeline) (rate(tidemark_search_requests_total{pipeline=~".+", status=~"5.."}[5m]))
          / sum by (namespace, pipeline) (rate(tidemark_search_requests_total{pipeline=~".+"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to search {{ $labels.pipeline }} fail."
          runbook_url: docs/runbook.md#tidemarksearcherrors

      # A listing without a pin is normal for a stream that keeps no history.
      - alert: TidemarkSearchDegraded
        expr: sum by (namespace, pipeline, stream, missing) (rate(tidemark_search_degraded_total{pipeline=~".+", missing!="pin"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Searches of {{ $labels.pipeline }}.{{ $labels.stream }} are answered without their {{ $labels.missing }} arm.
          runbook_url: docs/runbook.md#tidemarksearchdegraded

      - alert: TidemarkSearchSlow
        expr: histogram_quantile(0.95, sum by (namespace, pipeline, le) (rate(tidemark_search_duration_seconds_bucket{pipeline=~".+"}[5m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One in twenty requests to search {{ $labels.pipeline }} takes over a second.
          runbook_url: docs/runbook.md#tidemarksearchslow
