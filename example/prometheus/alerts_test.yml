# Run with: promtool test rules alerts_test.yml
# Node "bad" has every trouble. Node "good" comes close to each, and must stay quiet.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="gpushare", instance="bad"}', values: 0x30 }
      - { series: 'up{job="gpushare", instance="good"}', values: 1x28 0 0 }
      - { series: 'gpushare_cards{instance="bad"}', values: 0x30 }
      - { series: 'gpushare_cards{instance="good"}', values: 2x30 }
      - { series: 'gpushare_card_healthy{instance="bad", card="1"}', values: 0x30 }
      - { series: 'gpushare_card_healthy{instance="good", card="1"}', values: 1x29 0 }
      - { series: 'gpushare_queue_oldest_wait_seconds{instance="bad", pool="class"}', values: 2000+60x30 }
      - { series: 'gpushare_queue_oldest_wait_seconds{instance="good", pool="class"}', values: 0+60x30 }
      - { series: 'gpushare_verdicts_total{instance="bad", kind="rerun"}', values: 0+1x30 }
      - { series: 'gpushare_verdicts_total{instance="good", kind="rerun"}', values: 90x15 93x14 }
      - { series: 'gpushare_verdicts_total{instance="good", kind="time_limit"}', values: 0+1x30 }
      - { series: 'gpushare_card_foreign_bytes{instance="bad", card="0"}', values: 2147483648x30 }
      - { series: 'gpushare_card_unowned_bytes{instance="bad", card="0"}', values: 1073741824x30 }
      - { series: 'gpushare_card_foreign_bytes{instance="good", card="0"}', values: 943718400x30 }
      - { series: 'gpushare_card_unowned_bytes{instance="good", card="0"}', values: 0x30 }
      - { series: 'gpushare_sample_duration_seconds_bucket{instance="bad", uuid="GPU-1", le="0.25"}', values: 0+50x30 }
      - { series: 'gpushare_sample_duration_seconds_bucket{instance="bad", uuid="GPU-1", le="1"}', values: 0+100x30 }
      - { series: 'gpushare_sample_duration_seconds_bucket{instance="bad", uuid="GPU-1", le="+Inf"}', values: 0+100x30 }
      - { series: 'gpushare_sample_duration_seconds_bucket{instance="good", uuid="GPU-2", le="0.25"}', values: 0+999x30 }
      - { series: 'gpushare_sample_duration_seconds_bucket{instance="good", uuid="GPU-2", le="1"}', values: 0+1000x30 }
      - { series: 'gpushare_sample_duration_seconds_bucket{instance="good", uuid="GPU-2", le="+Inf"}', values: 0+1000x30 }
    alert_rule_test:
      - alertname: GPUShareDriverDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad, job: gpushare }
            exp_annotations: { summary: "The driver on bad is down, so no watchdog runs. Check the Nomad agent." }
      - alertname: GPUShareNoCards
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad }
            exp_annotations: { summary: "bad has no card to share. Run gpushare doctor." }
      - alertname: GPUShareCardUnhealthy
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad, card: "1" }
            exp_annotations: { summary: "Card 1 on bad is unhealthy. gpushare status says why." }
      - alertname: GPUShareQueueStuck
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad, pool: class }
            exp_annotations: { summary: "A task has waited over an hour in pool class on bad. gpushare status says why." }
      - alertname: GPUShareFrequentReruns
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad, kind: rerun }
            exp_annotations: { summary: "Neighbours' bursts keep failing tasks on bad. gpushare status names them." }
      - alertname: GPUShareMemoryOutsideTasks
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad, card: "0" }
            exp_annotations: { summary: "Card 0 on bad has 3GiB in use outside tasks." }
      - alertname: GPUShareSlowReadings
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad, uuid: GPU-1 }
            exp_annotations: { summary: "NVML answers slowly for GPU-1 on bad, so bursts last longer." }
