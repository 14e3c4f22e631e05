package devagent

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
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

var clientsStarted atomic.Int64

// taskPorts gives each client its own part of Nomad's range. They share one loopback, which Nomad does not know.
func taskPorts() (first, last int) {
	const lowest, each, parts = 20000, 100, 120
	first = lowest + each*int(clientsStarted.Add(1)%parts)
	return first, first + each - 1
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
    endpoint = %q
    %s
  }
}
`

const aclHCL = `
acl {
  enabled = %t
}
`

const serverHCL = `
server {
  enabled          = true
  bootstrap_expect = 1
  %s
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
  publish_allocation_metrics = %t
}
client {
  enabled           = true
  servers           = [%q]
  network_interface = "lo"
  min_dynamic_port  = %d
  max_dynamic_port  = %d
  cpu_total_compute = 100000
  gc_max_allocs     = 10000
  gc_disk_usage_threshold  = %g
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
	common := fmt.Sprintf(commonHCL, name, a.DataDir(), p.http, p.rpc, p.serf, nowhere, cmp.Or(a.dockerEndpoint, nowhere), a.dockerHCL)
	return os.WriteFile(a.ConfigPath(), []byte(common+strings.Join(role, "\n")+"\n"), 0o644)
}
