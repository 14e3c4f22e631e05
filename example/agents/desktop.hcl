# One machine whose card also drives a display. After `make install`:
#   sudo nomad agent -config=example/agents/desktop.hcl

data_dir  = "/opt/nomad/data" # plugins load from its plugins/ folder
bind_addr = "127.0.0.1"

advertise {
  http = "127.0.0.1"
  rpc  = "127.0.0.1"
  serf = "127.0.0.1"
}

server {
  enabled          = true
  bootstrap_expect = 1
}

client {
  enabled = true
}

# Without this, Nomad 1.11 shows no CPU, RAM or GPU use for a task.
telemetry {
  publish_allocation_metrics = true
}

plugin "nomad-driver-gpushare" {
  config {
    runs_per_card   = 2      # `gpu {}` is half the card
    reserved_memory = "1GiB" # for the display and a browser
  }
}

# For jobs that ask for device "gpushare/gib".
plugin "nomad-device-gpushare" {}
