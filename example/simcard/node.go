package simcard

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
)

// Linux keeps majors 60 and 61 for local use, so no driver is behind the stand-in nodes.
const (
	nodeMajor    = 60
	controlMinor = 255
	uvmMinor     = 254
)

// A Node is one machine's cards: a folder with the libraries, the workload, their
// shared state and the stand-in device nodes.
type Node struct {
	kit   *Kit
	dir   string
	file  *os.File // of state; kept open, as closing it would drop this process's record locks
	state *nodeState
	cards []*Card
}

// NewNode makes a node in dir, in place of any that was there. Only root gets
// device nodes; without them, workloads need Card.Command.
func (k *Kit) NewNode(dir string, cards ...Spec) (*Node, error) {
	if len(cards) > maxGPUs {
		return nil, fmt.Errorf("a simulated node has at most %d cards, not %d", maxGPUs, len(cards))
	}
	for index, spec := range cards {
		if err := spec.validate(); err != nil {
			return nil, fmt.Errorf("simulated card %d: %w", index, err)
		}
	}
	dir, err := makeDir(dir)
	if err != nil {
		return nil, err
	}
	n := &Node{kit: k, dir: dir}
	if n.file, n.state, err = createState(n.statePath()); err != nil {
		return nil, err
	}
	for index, spec := range cards {
		// Backwards and past the last index, to catch code that takes one number for the other.
		minor := 2*len(cards) - 1 - index
		card := &Card{UUID: uuidFor(dir, index), Index: index, Minor: minor, Spec: spec, node: n, entry: index, state: &n.state.cards[index]}
		card.state.fill(card.UUID, minor, spec)
		n.cards = append(n.cards, card)
	}
	n.state.count = int64(len(cards))
	if err := n.furnish(); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

// uuidFor differs between nodes, and stays the same for a node made again.
func uuidFor(dir string, index int) string {
	h := sha256.Sum256(fmt.Appendf(nil, "%d %s", index, dir))
	return fmt.Sprintf("GPU-%x-%x-%x-%x-%x", h[:4], h[4:6], h[6:8], h[8:10], h[10:16])
}

func (n *Node) furnish() error {
	if err := errors.Join(
		os.Chmod(n.dir, 0o755),
		freshDir(n.DevRoot(), 0o755),
		freshDir(n.Signal(""), 0o777|fs.ModeSticky),
		freshDir(filepath.Dir(n.LibraryDir()), 0o755),
		freshDir(n.LibraryDir(), 0o755),
		n.copyFromKit(workloadFile, n.Workload()),
		n.Install(CurrentLibrary),
	); err != nil || os.Geteuid() != 0 {
		return err
	}
	minors := map[string]int{"nvidiactl": controlMinor, "nvidia-uvm": uvmMinor}
	for _, card := range n.cards {
		minors[fmt.Sprint("nvidia", card.Minor)] = card.Minor
	}
	for name, minor := range minors {
		if err := makeNode(filepath.Join(n.DevRoot(), name), nodeMajor, minor); err != nil {
			return err
		}
	}
	return nil
}

func makeNode(path string, major, minor int) error {
	if err := unix.Mknod(path, unix.S_IFCHR, int(unix.Mkdev(uint32(major), uint32(minor)))); err != nil {
		return fmt.Errorf("making the device node %s: %w", path, err)
	}
	return os.Chmod(path, 0o666)
}

func (n *Node) statePath() string { return filepath.Join(n.dir, "state") }

// Dir is the folder that tasks need, writable, at the same path.
func (n *Node) Dir() string { return n.dir }

// DevRoot is the value for dev_root.
func (n *Node) DevRoot() string { return filepath.Join(n.dir, "dev") }

// Workload is the program for tasks to run.
func (n *Node) Workload() string { return filepath.Join(n.dir, workloadFile) }

// Env has the variables with which a program on the host loads this node's libraries.
// libcuda then shows every card, though /dev has no nodes for them.
func (n *Node) Env() []string {
	return []string{"LD_LIBRARY_PATH=" + n.LibraryDir(), "SIMCARD_WITHOUT_NODES=1"}
}

// Signal is a path that any task can create or see, for the steps touch and await.
func (n *Node) Signal(name string) string { return filepath.Join(n.dir, "signals", name) }

// Card returns the card with that index.
func (n *Node) Card(index int) *Card { return n.cards[index] }

// MostProcesses is the most contexts there have been at once, on all cards together.
func (n *Node) MostProcesses() int { return int(n.state.mostProcesses.Load()) }

// SetDriver decides how NVML's start goes from now on.
func (n *Node) SetDriver(state DriverState) { n.state.driver.Store(int64(state)) }

// Close ends this process's control of the node and its cards, which must not
// be used afterwards. The folder stays.
func (n *Node) Close() error { return errors.Join(n.state.unmap(), n.file.Close()) }

func (n *Node) copyFromKit(name, to string) error {
	content, err := os.ReadFile(filepath.Join(n.kit.dir, name))
	if err != nil {
		return err
	}
	return place(to, content, 0o755)
}

// place writes a whole file at once, with that mode whatever the umask.
func place(path string, content []byte, mode fs.FileMode) error {
	// A child forked now would hold the file open for writing, and running it would fail with ETXTBSY.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	return renameio.WriteFile(path, content, mode, renameio.WithStaticPermissions(mode), renameio.WithTempDir(filepath.Dir(path)))
}

func freshDir(path string, mode fs.FileMode) error {
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	if err := os.Mkdir(path, mode); err != nil {
		return err
	}
	return os.Chmod(path, mode)
}
