# A raised level is Tidegate doing its job, and wakes nobody. These rules page only when work that matters
# is stopped, late or lost. "Important" means the priorities urgent, high and default.
groups:
  - name: tidegate-protecting
    rules:
      - alert: TidegateProtecting
        expr: |
          max by (group) (tidegate_handler_level) >= 2
          unless on (group) ALERTS{alertname=~"Tidegate.*", alertstate="firing", shedding="hurts"}
        for: 5m
        labels: {severity: info, shedding: protective}
        annotations:
          summary: "{{ $labels.group }} is holding work back, and nothing important is stopped, late or lost"

  - name: tidegate-hurting
    rules:
      - alert: TidegateImportantWorkPaused
        # An average, because a breaker that lets one probe succeed now and then would restart a `for`.
        expr: |
          max by (group, source, reason) (
            avg_over_time(tidegate_handler_paused{priority=~"urgent|high|default", reason!="operator"}[3m])
          ) > 0.5
        for: 3m
        labels: {severity: page, shedding: hurts}
        annotations:
          summary: "{{ $labels.group }} has stopped {{ $labels.source }} ({{ $labels.reason }})"

      - alert: TidegateImportantWorkLate
        # Old messages in a backlog that shrinks are a worker catching up.
        expr: |
          max by (group, source) (tidegate_queue_age_seconds) > 300
          and sum by (group, source) (deriv(tidegate_backlog_messages[10m])) >= 0
          and count by (group, source) (tidegate_handler_level{priority=~"urgent|high|default"})
          unless max by (group, source) (tidegate_handler_paused{reason="operator"}) == 1
        for: 5m
        labels: {severity: page, shedding: hurts}
        annotations:
          summary: "{{ $labels.source }} is over 5 minutes behind in {{ $labels.group }}, and not catching up"

      - alert: TidegateMessagesLost
        # The second half sees a loss that a new worker found before its first scrape.
        expr: |
          sum by (group, source) (
            increase(tidegate_dropped_total{reason="retention"}[15m]) > 0
            or (tidegate_dropped_total{reason="retention"} > 0 unless tidegate_dropped_total offset 15m)
          )
        labels: {severity: page, shedding: hurts}
        annotations:
          summary: "Retention removed messages of {{ $labels.source }} before {{ $labels.group }} handled them"

      - alert: TidegateMessagesExpiring
        expr: |
          (
            sum by (group, source) (rate(tidegate_parked_total{reason="expired"}[5m]))
            + sum by (group, source) (rate(tidegate_dropped_total{reason="expired"}[5m]))
          ) / sum by (group, source) (rate(tidegate_offered_total[5m])) > 0.01
          and count by (group, source) (tidegate_handler_level{priority=~"urgent|high|default"})
        for: 5m
        labels: {severity: warning, shedding: hurts}
        annotations:
          summary: "Over 1% of {{ $labels.source }} misses its deadline in {{ $labels.group }}"

      - alert: TidegateBackgroundWorkStarved
        expr: |
          max by (group, source) (
            avg_over_time(tidegate_handler_paused{priority=~"background|optional", reason!="operator"}[10m])
          ) > 0.8
        for: 1h
        labels: {severity: warning, shedding: hurts}
        annotations:
          summary: "{{ $labels.source }} has hardly run in {{ $labels.group }} for an hour"

  - name: tidegate-faults
    rules:
      - alert: TidegateMessagesParked
        # Costly messages come back by themselves.
        expr: |
          sum by (group, source) (rate(tidegate_parked_total{reason!~"costly|expired"}[5m]))
          / sum by (group, source) (rate(tidegate_offered_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.group }} parks over 1% of {{ $labels.source }}"

      - alert: TidegateSourceTrouble
        expr: max by (group, source, reason) (tidegate_source_trouble{reason!="disconnected"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.source }} has trouble in {{ $labels.group }}: {{ $labels.reason }}"

      - alert: TidegateDisconnected
        expr: |
          min by (group) (tidegate_connected) == 0
          or max by (group) (tidegate_source_trouble{reason="disconnected"})
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "A worker of {{ $labels.group }} cannot reach its broker"

      - alert: TidegateNoWorkers
        # For an hour after the last one was seen. Leave out the groups that scale to zero.
        expr: |
          count by (group) (last_over_time(tidegate_connected[1h])) unless count by (group) (tidegate_connected)
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "No worker of {{ $labels.group }} is running"
