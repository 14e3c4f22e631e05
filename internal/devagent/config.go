package devagent

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

type ports struct{ http, rpc, serf int }

func freePorts() (p ports, err error) {
	for _, port := range []*int{&p.http, &p.rpc, &p.serf} {
		if *port, err = freePort(); err != nil {
			return ports{}, err
		}
	}
	return p, nil
}

// Nomad polls Consul even with every feature off, so it gets a socket that
// does not exist.
const commonHCL = `name       = %q
data_dir   = %q
bind_addr  = "127.0.0.1"
log_level  = "DEBUG"
disable_update_check = true

advertise {
  http = "127.0.0.1"
  rpc  = "127.0.0.1"
  serf = "127.0.0.1"
}
ports {
  http = %d
  rpc  = %d
  serf = %d
}
limits {
  http_max_conns_per_client = 0
  rpc_max_conns_per_client  = 0
}
consul {
  address          = %q
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}
plugin "docker" {
  config {
    endpoint = %[6]q
  }
}
`

// The long grace keeps a client that is slow or stopped on purpose from
// losing its allocations.
const serverHCL = `
server {
  enabled          = true
  bootstrap_expect = 1
  heartbeat_grace  = "1h"
  default_scheduler_config {
    memory_oversubscription_enabled = true
    preemption_config {
      batch_scheduler_enabled   = true
      service_scheduler_enabled = true
    }
  }
}
`

// The env_ fingerprinters dial cloud metadata addresses. The compute total and
// the collector's limits let a small machine take hundreds of tasks.
const clientHCL = `
datacenter = %q
plugin_dir = %q

telemetry {
  publish_allocation_metrics = true
}
client {
  enabled           = true
  servers           = [%q]
  network_interface = "lo"
  cpu_total_compute = 100000
  gc_max_allocs     = 10000
  gc_disk_usage_threshold  = 100
  gc_inode_usage_threshold = 100
  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist"     = %q
  }
%s
}
`

const rawExecHCL = `
plugin "raw_exec" {
  config {
    enabled = true
  }
}
`

func (a *agent) writeConfig(name string, p ports, role ...string) error {
	nowhere := "unix://" + filepath.Join(a.tmp, "nowhere.sock")
	common := fmt.Sprintf(commonHCL, name, a.DataDir(), p.http, p.rpc, p.serf, nowhere)
	return os.WriteFile(a.ConfigPath(), []byte(common+strings.Join(role, "\n")+"\n"), 0o644)
}
