package sandbox

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"os"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
)

// In a group's own network, Nomad sends clients to the port's `to`, where the program listens too.
// Two sockets cannot have one port. So the proxy has another, and the kernel hands it the connections to this one.

// pastProxy is the one address whose connections reach the program.
var pastProxy = netip.MustParseAddr("127.0.0.2")

type steered struct {
	net.Listener
	rule io.Closer
}

func (l steered) Close() error {
	_ = l.rule.Close()
	return l.Listener.Close()
}

// listenBeside accepts this thread's network's connections to a port, and leaves the port free.
func listenBeside(port int) (net.Listener, error) {
	var config net.ListenConfig
	config.SetMultipathTCP(false) // the kernel steers only to plain TCP
	listener, err := config.Listen(context.Background(), "tcp", ":0")
	if err != nil {
		return nil, err
	}
	rule, err := steer(port, listener.(*net.TCPListener))
	if err != nil {
		_ = listener.Close()
		return nil, err
	}
	return steered{listener, rule}, nil
}

func steer(port int, to *net.TCPListener) (io.Closer, error) {
	sockets, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.SockMap, KeySize: 4, ValueSize: 8, MaxEntries: 1})
	if err != nil {
		return nil, err
	}
	defer func() { _ = sockets.Close() }() // the program keeps it
	raw, _ := to.SyscallConn()             // it is open
	if _ = raw.Control(func(fd uintptr) { err = sockets.Put(uint32(0), uint64(fd)) }); err != nil {
		return nil, err
	}
	// The offsets are those in the kernel's struct bpf_sk_lookup. No UDP packet can be assigned to a TCP socket.
	const remoteIP4, localPort, pass = 16, 60, 1
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.SkLookup, AttachType: ebpf.AttachSkLookup, Instructions: asm.Instructions{
		asm.Mov.Reg(asm.R6, asm.R1),
		asm.LoadMem(asm.R2, asm.R6, localPort, asm.Word),
		asm.JNE.Imm32(asm.R2, int32(port), "done"),
		asm.LoadMem(asm.R2, asm.R6, remoteIP4, asm.Word),
		asm.JEq.Imm32(asm.R2, int32(binary.NativeEndian.Uint32(pastProxy.AsSlice())), "done"),

		asm.LoadMapPtr(asm.R1, sockets.FD()),
		asm.StoreImm(asm.RFP, -4, 0, asm.Word),
		asm.Mov.Reg(asm.R2, asm.RFP),
		asm.Add.Imm(asm.R2, -4),
		asm.FnMapLookupElem.Call(),
		asm.JEq.Imm(asm.R0, 0, "done"),

		asm.Mov.Reg(asm.R7, asm.R0),
		asm.Mov.Reg(asm.R1, asm.R6),
		asm.Mov.Reg(asm.R2, asm.R7),
		asm.Mov.Imm(asm.R3, 0),
		asm.FnSkAssign.Call(),
		asm.Mov.Reg(asm.R1, asm.R7),
		asm.FnSkRelease.Call(),

		asm.Mov.Imm(asm.R0, pass).WithSymbol("done"),
		asm.Return(),
	}})
	if err != nil {
		return nil, err
	}
	defer func() { _ = program.Close() }() // the link keeps it
	network, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return nil, err
	}
	defer closeAll(network)
	return link.AttachNetNs(int(network.Fd()), program)
}
