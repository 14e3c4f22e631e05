package gpu

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// This file finds the MIG instances that the operator made. No call in this package changes them.

// lookAtParent lists the instances of a card in MIG mode. Those that the last look found keep their devices.
func (s *session) lookAtParent(handle nvml.Device, index int, kinds model.Kinds, last contents) (found contents, _ error) {
	if found.parent = last.parent; found.parent == nil {
		found.parent = s.newDevice(index, kinds)
		found.parent.divided = true
		if err := found.parent.probeIdentity(handle); err != nil {
			return found, err
		}
	}
	switch {
	case kinds.NoMIG:
		return found, unfit("it is in MIG mode, and the agent's config has mig = false")
	case !s.has.instances:
		return found, unfit("it is in MIG mode, and this NVML library cannot list its instances: upgrade the NVIDIA driver")
	}
	places, ret := handle.GetMaxMigDeviceCount()
	if ret != nvml.SUCCESS {
		return found, failure("counting its MIG instances", ret)
	}
	for place := range places {
		instance, ret := handle.GetMigDeviceHandleByIndex(place)
		if ret == nvml.ERROR_NOT_FOUND || ret == nvml.ERROR_INVALID_ARGUMENT {
			continue
		} else if ret != nvml.SUCCESS {
			return found, failure("listing its MIG instances", ret)
		}
		switch d, err := found.parent.probeInstance(instance, place, last.devices); {
		case errors.Is(err, errUnfit):
			found.notes = append(found.notes, fmt.Sprintf("Card %d:%d is skipped: %v.", index, place, err))
		case err != nil:
			return found, err
		default:
			found.devices = append(found.devices, d)
		}
	}
	if len(found.devices) > 0 {
		return found, nil
	}
	return found, unfit("it is in MIG mode and has no instance to share; make some with `nvidia-smi mig -i %d -cgi PROFILE -C`, or run `nvidia-smi -i %[1]d -mig 0`", index)
}

// probeInstance describes one of a parent's instances. NVML's header promises few calls on an instance, so the rest is the parent's.
func (d *device) probeInstance(handle nvml.Device, place int, known []*device) (*device, error) {
	uuid, uuidRet := handle.GetUUID()
	name, nameRet := handle.GetName()
	gpuInstance, gpuRet := handle.GetGpuInstanceId()
	computeInstance, computeRet := handle.GetComputeInstanceId()
	if err := failure("identifying a MIG instance", cmp.Or(uuidRet, nameRet, gpuRet, computeRet)); err != nil {
		return nil, err
	}
	if strings.Contains(uuid, "/") {
		return nil, unfit("MIG instances have UUIDs of their own only from NVIDIA driver 470 on")
	}
	// Older drivers give the parent's name, and instances of two sizes must not pass for one model.
	if !strings.Contains(name, "MIG") {
		memory, ret := handle.GetMemoryInfo()
		if ret != nvml.SUCCESS {
			return nil, failure("reading a MIG instance's memory", ret)
		}
		name += fmt.Sprintf(" MIG %dgb", (size.FromBytes(memory.Total)+size.GiB-1)/size.GiB)
	}
	mig := model.MIG{Parent: d.card.UUID, Place: place, GPUInstance: gpuInstance, ComputeInstance: computeInstance}
	if i := slices.IndexFunc(known, func(k *device) bool { return k.card.UUID == uuid && k.card.Model == name && k.card.MIG == mig }); i >= 0 {
		return known[i], nil
	}
	instance := d.newDevice(d.card.Index, d.kinds)
	instance.parent, instance.card = d, d.card
	instance.card.UUID, instance.card.Model, instance.card.MIG = uuid, name, mig
	return instance, runProbes(handle, instance.probeComputeMode, instance.probeMemory, instance.probeProcesses)
}

// Choose takes out the cards that the operator ignores, and leaves one card for each GPU instance, with its device nodes.
// The compute instances of one have the same memory, so ignoring any ignores them all. One that is among known stays the chosen one.
func (inv *Inventory) Choose(ignored func(Card) bool, devRoot string, known []Card) {
	all := inv.Cards
	inv.Cards, inv.Parents = nil, slices.DeleteFunc(inv.Parents, ignored)
	wasKnown := func(c Card) int { return slices.IndexFunc(known, func(k Card) bool { return k.UUID == c.UUID }) }
	var capMinors map[string]int
	for _, c := range all {
		siblings := slices.DeleteFunc(slices.Clone(all), func(o Card) bool { return o.Whole() != c.Whole() || o.MIG.GPUInstance != c.MIG.GPUInstance })
		if slices.ContainsFunc(siblings, ignored) {
			inv.Skipped[c.Index] = fmt.Sprintf("this %s is in the agent's ignored_gpu_ids", c.Model)
			continue
		}
		if !c.IsInstance() {
			inv.Cards = append(inv.Cards, c)
			continue
		}
		if chosen := siblings[max(0, slices.IndexFunc(siblings, func(o Card) bool { return wasKnown(o) >= 0 }))]; chosen.UUID != c.UUID {
			inv.Notes = append(inv.Notes, fmt.Sprintf("Card %s is skipped: it has the memory of card %s, where tasks run. To use its compute, give that GPU instance one compute instance.", c.Label(), chosen.Label()))
			continue
		}
		gpuInstance := fmt.Sprintf("gpu%d/gi%d", c.Minor, c.MIG.GPUInstance)
		c.MIG.Caps = [2]model.Capability{{Name: gpuInstance + "/access"}, {Name: fmt.Sprintf("%s/ci%d/access", gpuInstance, c.MIG.ComputeInstance)}}
		if i := wasKnown(c); i >= 0 && known[i].MIG.Caps[1].Name == c.MIG.Caps[1].Name {
			c.MIG.Caps = known[i].MIG.Caps
		} else {
			if capMinors == nil {
				capMinors = readCapMinors(devRoot)
			}
			c.MIG.Caps[0].Minor, c.MIG.Caps[1].Minor = capMinors[c.MIG.Caps[0].Name], capMinors[c.MIG.Caps[1].Name]
		}
		if c.MIG.Caps[0].Minor == 0 || c.MIG.Caps[1].Minor == 0 {
			inv.Skipped[c.Index] = "it is in MIG mode, and " + capMinorsFile + " does not name its instances' device nodes"
			inv.Notes = append(inv.Notes, fmt.Sprintf("Card %s is skipped: %s does not name its device nodes; let the agent read that file.", c.Label(), capMinorsFile))
			continue
		}
		inv.Cards = append(inv.Cards, c)
	}
	for _, c := range inv.Cards {
		delete(inv.Skipped, c.Index) // only some of its instances were
	}
}

const capMinorsFile = "/proc/driver/nvidia-caps/mig-minors"

// readCapMinors looks in the root that dev_root is part of, and then in this one. It returns what it could read.
func readCapMinors(devRoot string) map[string]int {
	text, err := os.ReadFile(filepath.Join(devRoot, "..", capMinorsFile))
	if err != nil {
		text, _ = os.ReadFile(capMinorsFile)
	}
	minors := map[string]int{}
	for line := range strings.Lines(string(text)) {
		name, number, _ := strings.Cut(strings.TrimSpace(line), " ")
		minors[name], _ = strconv.Atoi(number)
	}
	return minors
}
