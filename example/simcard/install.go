package simcard

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

const (
	nvmlName = "libnvidia-ml.so"
	cudaName = "libcuda.so"
	// statePlaceholder is state_path in c/nvml.c.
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
	nvml, nvmlErr := os.ReadFile(filepath.Join(n.kit.dir, variant.file()))
	cuda, cudaErr := os.ReadFile(filepath.Join(n.kit.dir, cudaFile))
	if err := errors.Join(nvmlErr, cudaErr); err != nil {
		return err
	}
	at := bytes.Index(nvml, []byte(statePlaceholder))
	if at < 0 {
		return errors.New("the kit's NVML is from another version of the simulated card: build the kit again")
	}
	copy(nvml[at:], n.statePath()+"\x00")
	return errors.Join(n.installLibrary(nvmlName, variant, nvml), n.installLibrary(cudaName, variant, cuda))
}

// installLibrary writes name.<version> and links name.1 to it, as NVIDIA's installer does.
func (n *Node) installLibrary(name string, variant Variant, content []byte) error {
	file := name + "." + variant.version()
	if err := place(filepath.Join(n.LibraryDir(), file), content, 0o755); err != nil {
		return err
	}
	return renameio.Symlink(file, filepath.Join(n.LibraryDir(), name+".1"))
}

// Uninstall removes the link by which NVML is loaded.
func (n *Node) Uninstall() error { return os.Remove(n.Library()) }
