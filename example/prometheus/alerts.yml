# Alerts for gpushare. Name this file under rule_files in prometheus.yml.
groups:
  - name: gpushare
    rules:
      - alert: GPUShareDriverDown
        expr: up{job="gpushare"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The driver on {{ $labels.instance }} is down, so no watchdog runs. Check the Nomad agent."

      - alert: GPUShareNoCards
        expr: gpushare_cards == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has no card to share. Run gpushare doctor."

      - alert: GPUShareCardUnhealthy
        expr: gpushare_card_healthy == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Card {{ $labels.card }} on {{ $labels.instance }} is unhealthy. gpushare status says why."

      - alert: GPUShareQueueStuck
        expr: gpushare_queue_oldest_wait_seconds > 3600
        labels: { severity: warning }
        annotations:
          summary: "A task has waited over an hour in pool {{ $labels.pool }} on {{ $labels.instance }}. gpushare status says why."

      - alert: GPUShareFrequentReruns
        expr: increase(gpushare_verdicts_total{kind="rerun"}[30m]) > 5
        labels: { severity: warning }
        annotations:
          summary: "Neighbours' bursts keep failing tasks on {{ $labels.instance }}. gpushare status names them."

      # 2 GiB is the most that fractions and default shares shrink to fit around.
      - alert: GPUShareMemoryOutsideTasks
        expr: gpushare_card_foreign_bytes + gpushare_card_unowned_bytes > 2 * 1024^3
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Card {{ $labels.card }} on {{ $labels.instance }} has {{ $value | humanize1024 }}B in use outside tasks."

      - alert: GPUShareSlowReadings
        expr: histogram_quantile(0.99, rate(gpushare_sample_duration_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "NVML answers slowly for {{ $labels.uuid }} on {{ $labels.instance }}, so bursts last longer."
