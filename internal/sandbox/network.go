package sandbox

import (
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// upstreamResolvConf is where systemd-resolved lists the servers behind its stub.
const upstreamResolvConf = "/run/systemd/resolve/resolv.conf"

// within runs do in the group's network namespace, or in the host's if there is none.
func (n Network) within(do func() error) error {
	if n.Namespace == "" {
		return do()
	}
	namespace, err := os.Open(n.Namespace)
	if err != nil {
		return err
	}
	defer closeAll(namespace)
	runtime.LockOSThread()
	own, err := os.Open("/proc/thread-self/ns/net")
	defer closeAll(own)
	if err == nil {
		err = os.NewSyscallError("setns", unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET))
	}
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	failure := do()
	if err := unix.Setns(int(own.Fd()), unix.CLONE_NEWNET); err != nil {
		return os.NewSyscallError("setns", err) // the thread stays locked, and so ends with its goroutine
	}
	runtime.UnlockOSThread()
	return failure
}

// raiseLoopback is for a group's network whose CNI plugins have left it down.
func (n Network) raiseLoopback() error {
	if n.Namespace == "" {
		return nil
	}
	return n.within(func() error { return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}) })
}

// openLowPorts lets a task with a network of its own listen below 1024, as Docker does.
func (n Network) openLowPorts(linux *specs.Linux) error {
	const setting = "net.ipv4.ip_unprivileged_port_start"
	if n.None {
		linux.Sysctl = map[string]string{setting: "0"}
	}
	if n.None || n.Namespace == "" {
		return nil
	}
	err := n.within(func() error { return os.WriteFile("/proc/sys/"+strings.ReplaceAll(setting, ".", "/"), []byte("0"), 0) })
	if err != nil {
		return fmt.Errorf("opening the low ports of the group's network: %w", err)
	}
	return nil
}

// ReachableNameServers lists the host's that answer in another network namespace, which those on loopback do not.
func ReachableNameServers() []string {
	upstream, _ := os.ReadFile(upstreamResolvConf) // most hosts have either
	for _, conf := range []string{readEtc("", "resolv.conf"), string(upstream)} {
		var servers []string
		for line := range strings.Lines(conf) {
			if words := strings.Fields(line); len(words) > 1 && words[0] == "nameserver" {
				if ip, err := netip.ParseAddr(words[1]); err == nil && !ip.IsLoopback() {
					servers = append(servers, words[1])
				}
			}
		}
		if servers != nil {
			return servers
		}
	}
	return nil
}

// resolvConf is the host's, with each kind of line that the group sets replaced.
func (n Network) resolvConf() string {
	lines := strings.Split(strings.TrimSpace(readEtc("", "resolv.conf")), "\n")
	replace := func(keyword string, values ...string) {
		if len(values) == 0 || values[0] == "" {
			return
		}
		lines = slices.DeleteFunc(lines, func(line string) bool { return strings.HasPrefix(line, keyword) })
		for _, value := range values {
			lines = append(lines, keyword+" "+value)
		}
	}
	replace("nameserver", n.Servers...)
	replace("search", strings.Join(n.Searches, " "))
	replace("options", strings.Join(n.Options, " "))
	return strings.Join(lines, "\n") + "\n"
}
