package sandbox

import (
	"fmt"
	"net"
	"os"
	"runtime"
	"testing"

	"github.com/shoenig/test/must"
	"golang.org/x/sys/unix"

	"github.com/gpushare/gpushare/internal/testbed/testenv"
)

func TestClaimedPortsAreFreeAndDifferentAndNotTheKernels(t *testing.T) {
	testenv.Root(t)
	runtime.LockOSThread() // the thread ends with the test, and its network with it
	must.NoError(t, unix.Unshare(unix.CLONE_NEWNET))
	const lastOfKernel = ports - 1 - 4000
	must.NoError(t, os.WriteFile("/proc/sys/net/ipv4/ip_local_port_range", fmt.Appendf(nil, "1024 %d", lastOfKernel), 0))
	taken := map[int]bool{}
	for port := lastOfKernel + 1; port < lastOfKernel+400; port++ {
		listener, err := net.Listen("tcp", fmt.Sprint(":", port))
		must.NoError(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		taken[port] = true
	}
	for range 400 {
		port, claim, err := Service{}.ClaimPort()
		must.NoError(t, err)
		t.Cleanup(func() { _ = claim.Close() })
		must.False(t, taken[port])
		must.Greater(t, lastOfKernel, port)
		taken[port] = true
	}

	// Some nodes give all ports to the kernel.
	must.NoError(t, os.WriteFile("/proc/sys/net/ipv4/ip_local_port_range", []byte("1024 65535"), 0))
	port, claim, err := Service{}.ClaimPort()
	must.NoError(t, err)
	must.False(t, taken[port])
	must.NoError(t, claim.Close())
}
