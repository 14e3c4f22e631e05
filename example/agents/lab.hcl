# A shared machine with two or more cards: a class has card 1 to itself, and
# everyone else shares the rest. People reach Nomad through SSH.

data_dir  = "/opt/nomad/data"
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

# Tasks on the host's network can reach Nomad too. Run `nomad acl bootstrap` once.
acl {
  enabled = true
}

client {
  enabled = true

  # For jobs/conda.nomad.hcl. The folder must exist.
  host_volume "torch-env" {
    path      = "/opt/envs/torch"
    read_only = true
  }
}

telemetry {
  publish_allocation_metrics = true
}

plugin "nomad-driver-gpushare" {
  config {
    runs_per_card = 4
    host_paths    = ["/datasets", "/scratch:rw"] # every task sees these, so they must exist

    # Each member of the group "lab" has a Nomad namespace named as their account. Only
    # that namespace can set `user` to the account, and its tasks then have the real home.
    account {
      group      = "lab"
      namespaces = ["$name"]
      home       = true
    }

    # Nobody gets ahead by naming new owners, or by asking for a higher priority.
    owner_is_namespace = true
    max_priority       = { "*" = 50 }

    # Jobs ask for it with gpu { pool = "class" }.
    pool {
      name          = "class"
      cards         = ["1"]
      runs_per_card = 1
    }
  }
}

plugin "nomad-device-gpushare" {}
