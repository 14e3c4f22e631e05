package fingerprint

import (
	"os"
	"slices"
	"strings"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/nomadplugin"
	"github.com/gpushare/gpushare/internal/reservation"
)

// This file leads a task of another driver to the cards that it reserved.

// Reserver gives the driver of the task that holds an instance, and all of that task's instances. It may know neither.
type Reserver func(instance string) (driver string, instances []string)

// giveCards are the drivers that give a task its cards themselves, the first two through NVIDIA's runtime. They are spared
// CUDA_VISIBLE_DEVICES: only a UUID names a card both on the host and in a container, and vLLM cannot read one.
var giveCards = []string{"docker", "podman", "gpushare"}

// reach adds CUDA_VISIBLE_DEVICES to the environment of the block with these instances and entries, and returns its device nodes.
// Neither gives a task another card, so a task whose driver is not known gets them too.
func (p *devicePlugin) reach(ids []string, entries []reservation.Entry, env map[string]string) (nodes []nomadplugin.Device) {
	driver, instances := p.reserver(ids[0])
	if slices.Contains(giveCards, driver) {
		return nil
	}
	node, _ := p.node() // it has just been read
	var cards []string
	for _, e := range entries {
		cards = append(cards, e.Card)
		for _, d := range node.Nodes[e.Card] {
			// A node that the host lacks would fail the start, though a task under raw_exec can still make it.
			if _, err := os.Stat(d.HostPath); err == nil && !slices.Contains(nodes, d) {
				nodes = append(nodes, d)
			}
		}
	}
	// Nomad keeps the nodes of every block, but only the last block's variables. Those describe the card that comes first.
	for _, e := range reservation.In(p.config.StateDir).All() {
		if slices.Contains(instances, e.First()) && !slices.Contains(cards, e.Card) {
			cards = append(cards, e.Card)
		}
	}
	// On a machine with one card there is no other to hide.
	if len(node.Cards)+len(node.Skipped) > 1 || slices.ContainsFunc(node.Cards, model.Card.IsInstance) {
		env["CUDA_VISIBLE_DEVICES"] = strings.Join(cards, ",")
	}
	return nodes
}

// OwnDevices are the device nodes of one of our own tasks, less those that its reservations hold for other drivers' tasks.
// It gets the nodes of the cards that it is granted, which may be others.
func OwnDevices(t nomadplugin.Task) []nomadplugin.Device {
	reserved, _ := Reservations(t.DeviceEnv)
	return slices.DeleteFunc(slices.Clone(t.Devices), func(d nomadplugin.Device) bool {
		return len(reserved) > 0 && strings.HasPrefix(d.TaskPath, "/dev/nvidia")
	})
}
