# A GPU node that joins existing servers, which need no plugin. Add your
# cluster's TLS and ACL settings.

data_dir = "/opt/nomad/data"

client {
  enabled = true
  servers = ["nomad.example.com"]
}

telemetry {
  publish_allocation_metrics = true
}

plugin "nomad-driver-gpushare" {
  config {
    unit            = "gib"            # jobs ask for device "gpushare/gib"
    placement       = "pack"           # `gpu` blocks leave whole cards free
    metrics_address = "127.0.0.1:9464" # for example/prometheus/alerts.yml

    images {
      cache_size = "200GiB"
    }

    watchdog {
      action = "stop" # "report" only tells, for a first week on a busy node
    }
  }
}

# Lets the scheduler find a node and a card with room.
plugin "nomad-device-gpushare" {}
