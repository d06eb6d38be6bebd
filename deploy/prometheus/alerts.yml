# The times assume a check every 15 minutes, as in systemd/accelsmoke.timer.
groups:
  - name: accelsmoke
    rules:
      - alert: AccelsmokeNodeFault
        expr: accelsmoke_node_fault == 1 unless accelsmoke_drill == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} failed a check through its hardware or system. Drain it."

      - alert: AccelsmokeEnvironmentBroken
        expr: accelsmoke_verdict{verdict="not_ready"} == 1 unless ignoring (verdict) accelsmoke_node_fault == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is NOT READY, but the node is not to blame. Look at its packages and variables."

      - alert: AccelsmokeDegraded
        expr: accelsmoke_verdict{verdict="degraded"} == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} computes correctly, but something is slow, worn or misconfigured."

      # A busy device is no fault: a job has it. A passive check that sees no fault is inconclusive by design.
      - alert: AccelsmokeInconclusive
        expr: >-
          accelsmoke_verdict{verdict="inconclusive"} == 1
          unless on (instance) accelsmoke_finding{blame="busy"}
          unless on (instance) accelsmoke_info{level="passive"}
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "The checks on {{ $labels.instance }} have reached no verdict for an hour."

      # node-exporter serves an old file as if it were current.
      - alert: AccelsmokeStale
        expr: time() - accelsmoke_last_run_timestamp_seconds > 3600
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has not been checked for over an hour, so its verdict may be wrong."

      - alert: AccelsmokeResultGone
        expr: >-
          max_over_time(accelsmoke_last_run_timestamp_seconds[1d])
          unless accelsmoke_last_run_timestamp_seconds
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} no longer exports a verdict."
