package simcard

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

const (
	nvmlName = "libnvidia-ml.so"
	cudaName = "libcuda.so"
	// statePlaceholder is state_path in c/nvml.c and c/libcuda/device.c.
	statePlaceholder = "the path of the state goes here"
)

// LibraryDir holds the NVIDIA driver's libraries. With DevRoot, it makes Dir a
// driver root as NVIDIA's container toolkit knows it.
func (n *Node) LibraryDir() string { return filepath.Join(n.dir, "usr", "lib64") }

// Library is the value for nvml_library.
func (n *Node) Library() string { return filepath.Join(n.LibraryDir(), nvmlName+".1") }

// Install puts that build of NVML in place, and libcuda with it, for processes
// that have not loaded them yet. Files of another version stay, with no link to them.
func (n *Node) Install(variant Variant) error {
	return errors.Join(n.installLibrary(nvmlName, variant.nvmlFile(), variant), n.installLibrary(cudaName, variant.cudaFile(), variant))
}

// installLibrary writes name.<version> and links name.1 and name to it, as NVIDIA's installer does.
func (n *Node) installLibrary(name, kitFile string, variant Variant) error {
	content, err := os.ReadFile(filepath.Join(n.kit.dir, kitFile))
	if err != nil {
		return err
	}
	at := bytes.Index(content, []byte(statePlaceholder))
	if at < 0 {
		return fmt.Errorf("the kit's %s is from another version of the simulated card: build the kit again", name)
	}
	copy(content[at:], n.statePath()+"\x00")
	file, link := name+"."+variant.version(), filepath.Join(n.LibraryDir(), name)
	if err := place(filepath.Join(n.LibraryDir(), file), content, 0o755); err != nil {
		return err
	}
	return errors.Join(renameio.Symlink(file, link+".1"), renameio.Symlink(name+".1", link))
}

// Uninstall removes the link by which NVML is loaded.
func (n *Node) Uninstall() error { return os.Remove(n.Library()) }
