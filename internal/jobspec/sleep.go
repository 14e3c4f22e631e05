package jobspec

import (
	"cmp"
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/proxy"
)

type sleepBlock struct {
	Port        string   `json:"port"`
	After       string   `json:"after"`
	ReadyPath   string   `json:"ready_path"`
	IgnorePaths []string `json:"ignore_paths"`
	WakeTimeout string   `json:"wake_timeout"`
	Protocol    string   `json:"protocol"`
}

func (b sleepBlock) read(r *Reader, t nomadplugin.Task) *proxy.Config {
	c := &proxy.Config{
		TCP:         r.Choice("sleep.protocol", b.Protocol, "http", "http", "tcp") == "tcp",
		After:       r.Duration("sleep.after", b.After, 10*time.Minute),
		WakeTimeout: r.Duration("sleep.wake_timeout", b.WakeTimeout, 5*time.Minute),
	}
	if c.After < time.Second || c.WakeTimeout < time.Second {
		r.Failf(`sleep.after and sleep.wake_timeout must be at least "1s"`)
	}
	if b.ReadyPath != "" {
		c.ReadyPath = r.urlPath("sleep.ready_path", b.ReadyPath).RequestURI()
	}
	for _, typed := range b.IgnorePaths {
		start, isPrefix := strings.CutSuffix(typed, "*")
		switch path := r.urlPath("sleep.ignore_paths", start).Path; {
		case !isPrefix:
			c.IgnorePaths = append(c.IgnorePaths, path)
		case path == "/":
			r.Failf(`sleep.ignore_paths = %q matches every path, so nothing would wake the service: write a longer prefix, such as "/heartbeat/*"`, typed)
		default:
			c.IgnorePrefixes = append(c.IgnorePrefixes, path)
		}
	}
	if c.TCP && len(b.IgnorePaths) > 0 {
		r.Failf(`sleep.ignore_paths needs protocol = "http": remove one of them`)
	}

	i := slices.IndexFunc(t.Ports, func(p nomadplugin.Port) bool { return p.Label == b.Port })
	if i < 0 {
		r.Failf("sleep.port = %q is not a port of the group: write a label such as \"http\", and add port \"http\" {} to the group's `network` block", b.Port)
		return c
	}
	port := t.Ports[i]
	c.To, c.Address = cmp.Or(max(0, port.To), port.Value), net.JoinHostPort(port.HostIP, strconv.Itoa(port.Value))
	if t.Network.Namespace != "" {
		c.Address = ":" + strconv.Itoa(c.To)
	}
	return c
}

// urlPath lets the first slash be left out.
func (r *Reader) urlPath(key, typed string) *url.URL {
	path, err := url.ParseRequestURI("/" + strings.TrimPrefix(typed, "/"))
	if err != nil || strings.Contains(typed, "://") || strings.Contains(typed, "*") {
		r.Failf(`%s = %q must be one whole path, such as "/health"; only an entry of ignore_paths may have a "*", at its end`, key, typed)
		return new(url.URL)
	}
	return path
}
