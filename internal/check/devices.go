package check

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/gpushare/gpushare/fingerprint"
	"github.com/gpushare/gpushare/internal/jobspec"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// device is a `device` block that asks for a card.
type device struct {
	fingerprint.Reservation
	name        string
	line        int
	constraints []*api.Constraint
}

// ownType matches the types of gpushare's devices: a pool, a unit, and whether they are spare.
var ownType = regexp.MustCompile(`^(?:([A-Za-z0-9][\w-]*)-)?(gib|share)(?:-spare)?$`)

// devicesOf leaves out other plugins' devices. For another driver's task, nvidia/gpu may well be one.
func (f *file) devicesOf(task *item, driver string) (devices []device) {
	for _, b := range task.first("resources").all("device", "Devices") {
		d := device{name: cmp.Or(b.label, b.text("Name")), line: b.line}
		// A name is a type, vendor/type or vendor/type/group.
		vendor, names := "", strings.SplitN(d.name, "/", 3)
		if d.Type = names[0]; len(names) > 1 {
			vendor, d.Type = names[0], names[1]
		}
		count, _ := strconv.Atoi(b.text("count"))
		d.Count = max(1, count)
		switch parts := ownType.FindStringSubmatch(d.Type); {
		case parts != nil && cmp.Or(vendor, driverName) == driverName:
			if d.Pool = cmp.Or(parts[1], model.DefaultPool); parts[2] == model.UnitGiB {
				d.Memory = size.MiB(d.Count) * size.GiB
			}
		case vendor == driverName:
			f.failf(d.line, `there is no device %q: write "gpushare/gib" or "gpushare/share", with "POOL-" before the unit or "-spare" after it`, d.name)
			continue
		case d.Type != model.NVIDIAType || cmp.Or(vendor, "nvidia") != "nvidia" || driver != driverName:
			continue
		}
		for _, c := range b.all("constraint", "Constraints") {
			constraint := api.NewConstraint(c.text("attribute", "LTarget"), cmp.Or(c.text("operator", "Operand"), "="), c.text("value", "RTarget"))
			// HCL's short forms, such as `regexp = "..."`, are left out, which lets more cards pass.
			if constraint.RTarget != "" && constraint.RTarget != jobspec.Unknown {
				d.constraints = append(d.constraints, constraint)
			}
		}
		devices = append(devices, d)
	}
	return devices
}

// maxCards is the most cards of one node that are looked at.
const maxCards = 64

// reservationsOf gives what the device plugin would. The count of nvidia/gpu is a number of cards.
func reservationsOf(devices []device) (all []fingerprint.Reservation) {
	for _, d := range devices {
		cards := 1
		if d.Type == model.NVIDIAType {
			cards, d.Count = min(d.Count, maxCards), 1
		}
		all = append(all, slices.Repeat([]fingerprint.Reservation{d.Reservation}, cards)...)
	}
	return all
}
