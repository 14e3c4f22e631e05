package jobspec

import (
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/nomadplugin"
)

var (
	hostName = word{regexp.MustCompile(`^[A-Za-z0-9_.-]+$`)}
	oneWord  = word{regexp.MustCompile(`^[[:graph:]]+$`)}
)

// word bounds the length itself. In the pattern, the bound would add 2 ms to the start of each of a task's helper processes.
type word struct{ pattern *regexp.Regexp }

func (w word) MatchString(text string) bool { return len(text) <= 253 && w.pattern.MatchString(text) }

// readNetwork returns what the job sets, over what its group does.
func (b Block) readNetwork(r *Reader, t nomadplugin.Task, o *model.Options) model.Network {
	n := model.Network{
		None:     r.Choice("network", b.Network, "", "none") == "none",
		Hostname: b.Hostname, Servers: b.DNSServers, Searches: b.DNSSearches, Options: b.DNSOptions,
	}
	const longestHostname = 64 // the kernel's
	if b.Hostname != "" && (!hostName.MatchString(b.Hostname) || len(b.Hostname) > longestHostname) {
		r.Failf(`hostname = %q must be up to %d letters, digits, "-" and "."`, b.Hostname, longestHostname)
	}
	for _, server := range b.DNSServers {
		if _, err := netip.ParseAddr(server); err != nil || !oneWord.MatchString(server) {
			r.Failf(`dns_servers = %q is not an IP address: write one such as "192.0.2.1", with no port`, server)
		}
	}
	for _, word := range slices.Concat(b.DNSSearches, b.DNSOptions) {
		if !oneWord.MatchString(word) {
			r.Failf("dns_search_domains and dns_options take one word in each item: split %q", word)
		}
	}

	onHost := !n.None && t.Network.Namespace == ""
	for _, typed := range b.ExtraHosts {
		name, address, _ := strings.Cut(strings.Replace(typed, "=", ":", 1), ":")
		if address = strings.Trim(address, "[] "); address == "host-gateway" && onHost {
			address = "127.0.0.1"
		}
		if _, err := netip.ParseAddr(address); err != nil || !oneWord.MatchString(address) || !hostName.MatchString(name) {
			r.Failf(`extra_hosts = %q must be a name and an IP address, such as "db:192.0.2.7" or "host:${attr.unique.network.ip-address}"`, typed)
		}
		o.Hosts = append(o.Hosts, fmt.Sprint(address, " ", name))
	}
	// In a group's own network, Nomad maps the ports.
	for _, port := range t.Ports {
		if onHost && slices.Contains(b.Ports, port.Label) && port.To > 0 && port.To != port.Value {
			n.Forwards = append(n.Forwards, model.Forward{Label: port.Label, From: net.JoinHostPort(port.HostIP, strconv.Itoa(port.Value)), To: port.To})
		}
	}
	return n
}
