package sandbox

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// A request must reach its own task, whatever else listens on the node. So the proxy
// connects only to a socket that one of the attempt's processes has open, before and after it connects.

// listener is a socket that listens for TCP.
type listener struct {
	// address is where it is reached.
	address netip.AddrPort
	// socket is what the link of any descriptor for it says, and link is that of one in the attempt.
	socket, link string
}

func (l listener) isOpen() bool {
	socket, _ := os.Readlink(l.link) // the process may have ended
	return socket == l.socket
}

// sharedPort is for SO_REUSEPORT, with which the kernel deals connections out among all programs of one user.
type sharedPort uint16

func (port sharedPort) Error() string {
	return fmt.Sprintf("another program listens on its port %d too, and would get its requests: have it listen on $GPUSHARE_PORT", uint16(port))
}

// dialProgram connects to the attempt's $GPUSHARE_PORT, or else to its port `to`.
func (a *attempt) dialProgram(ctx context.Context, to int) (conn net.Conn, err error) {
	<-a.started // looking sooner would only slow the start
	known := a.listener.Load()
	l := known
	if l == nil || !l.isOpen() {
		if l, err = a.findListener(to); err != nil {
			if known == nil && errors.As(err, new(sharedPort)) {
				a.refuse(err)
			}
			return nil, err
		}
	}
	var dialer net.Dialer
	onTo := int(l.address.Port()) == to
	if onTo && a.Network.Namespace != "" {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(pastProxy, 0))
	}
	if err := a.Network.within(func() error { conn, err = dialer.DialContext(ctx, "tcp", l.address.String()); return err }); err != nil {
		return nil, err
	}
	// Another replica may join a port that the job has chosen, at any time.
	if l != known || !l.isOpen() || onTo && a.Network.Namespace == "" {
		again, err := a.findListener(to)
		if err == nil && again.address != l.address {
			err = errors.New("it has closed its port")
		}
		if err != nil {
			_ = conn.Close()
			return nil, err
		}
		a.listener.Store(again)
	}
	return conn, nil
}

// findListener's errors end the sentence "It is not ready, as".
func (a *attempt) findListener(to int) (*listener, error) {
	var all []listener
	own := a.sockets()
	if len(own) > 0 {
		if err := a.Network.within(func() (err error) { all, err = listeners(); return err }); err != nil {
			return nil, fmt.Errorf("the node's kernel does not list its sockets, for which it needs the module tcp_diag: %w", err)
		}
	}
	for _, port := range []int{a.ServicePort, to} {
		i := slices.IndexFunc(all, func(l listener) bool { return own[l.socket] != "" && int(l.address.Port()) == port })
		if i < 0 {
			continue
		}
		l := all[i]
		isRival := func(other listener) bool { return own[other.socket] == "" && other.address == l.address }
		if slices.ContainsFunc(all, isRival) {
			// A worker may have opened its own socket just now.
			if maps.Copy(own, a.sockets()); slices.ContainsFunc(all, isRival) {
				return nil, sharedPort(port)
			}
		}
		l.link = own[l.socket]
		return &l, nil
	}
	if i := slices.IndexFunc(all, func(l listener) bool { return own[l.socket] != "" }); i >= 0 {
		return nil, fmt.Errorf("it listens on port %d, and not on $GPUSHARE_PORT or its port's `to`", all[i].address.Port())
	}
	return nil, errors.New("it does not listen on $GPUSHARE_PORT")
}

// sockets has a link for each that the attempt has open, from the oldest process that has it.
func (a *attempt) sockets() map[string]string {
	pids, _ := a.Cgroup.Pids() // without a list, nothing is found
	links := map[string]string{}
	for _, pid := range slices.Sorted(slices.Values(pids)) {
		descriptors, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid)) // it may have ended
		for _, d := range descriptors {
			link := fmt.Sprintf("/proc/%d/fd/%s", pid, d.Name())
			if socket, _ := os.Readlink(link); strings.HasPrefix(socket, "socket:") && links[socket] == "" {
				links[socket] = link
			}
		}
	}
	return links
}

// listeners lists those of the thread's network. The library's own call, and /proc/net/tcp, go through every connection too, which takes milliseconds.
func listeners() (all []listener, _ error) {
	// The sizes and offsets are those of the kernel's inet_diag_req_v2 and inet_diag_msg.
	const querySize, states, port, address, inode, rowSize = 56, 4, 4, 8, 68, 72
	for _, family := range []struct{ number, addressSize byte }{{unix.AF_INET, net.IPv4len}, {unix.AF_INET6, net.IPv6len}} {
		query := append([]byte{family.number, unix.IPPROTO_TCP}, make([]byte, querySize-2)...)
		binary.NativeEndian.PutUint32(query[states:], 1<<netlink.TCP_LISTEN)
		request := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP)
		request.AddRawData(query)
		rows, err := request.Execute(unix.NETLINK_INET_DIAG, nl.SOCK_DIAG_BY_FAMILY)
		if err != nil {
			return nil, err
		}
		for _, row := range rows {
			ip, _ := netip.AddrFromSlice(row[address:][:family.addressSize])
			attributes, _ := nl.ParseRouteAttrAsMap(row[rowSize:]) // the kernel wrote them
			if ip.IsUnspecified() && slices.Equal(attributes[netlink.INET_DIAG_SKV6ONLY].Value, []byte{1}) {
				ip = netip.IPv6Loopback()
			} else if ip.IsUnspecified() {
				ip = netip.AddrFrom4([4]byte{127, 0, 0, 1})
			}
			all = append(all, listener{
				address: netip.AddrPortFrom(ip.Unmap(), binary.BigEndian.Uint16(row[port:])),
				socket:  fmt.Sprintf("socket:[%d]", binary.NativeEndian.Uint32(row[inode:])),
			})
		}
	}
	return all, nil
}

// refuse ends an attempt that has started, as if it could not have.
func (a *attempt) refuse(why error) {
	a.locked(func() { a.refusal = why.Error() })
	a.kill()
}
