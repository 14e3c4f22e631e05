package cluster

// This file holds the sentences of a view. Each says what is so, and then what to do about it.

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpushare/gpushare/internal/plural"
)

// Notes on the whole view.

const noNodeAccess = "This token may not read nodes, so only the cards of its tasks are shown. " +
	"For the rest, add `node { policy = \"read\" }` to its policy."

func onlySomeNamespaces(hasToken bool) string {
	if !hasToken {
		return "NOMAD_TOKEN is not set, so only tasks in namespaces that anyone may read are shown and counted."
	}
	return "Only tasks in namespaces that this token may read are shown and counted."
}

func noFileAccess(namespaces []string) string {
	return fmt.Sprintf("This token may not read allocations' files in %s, so the state and share of the tasks there are unknown. "+
		"Add the capability \"read-fs\" to its policy.", some(namespaces))
}

func outOfTime(limit time.Duration) string {
	return fmt.Sprintf("Not everything was read within %s. Try again, or set NOMAD_ADDR to an agent that is nearer.", limit)
}

// Problems of a node.

const (
	nodeIsDown      = "Nomad has lost touch with this node. These are the cards that it last had; what runs on them is unknown."
	reportIsMissing = "A task has no report. The node may have an older gpushare, or not have booked a task of another driver. Run `gpushare status` there."
	reportsAreOld   = "Reports here are over a minute old, and are not shown. Either the driver has stopped, or the node's clock and this machine's differ."
)

func driverIsUnhealthy(description string) string {
	return "The driver takes no new tasks: " + description
}

func nodeIsSilent(limit time.Duration) string {
	return fmt.Sprintf("The node did not answer within %s, so what its tasks do is unknown. Check its Nomad agent.", limit)
}

func nodeIsUnreachable(err error) string {
	return fmt.Sprintf("Nomad could not get a report from this node (%s). Check its Nomad agent.", Cause(err))
}

// Why a group is blocked, and whether it could fit.

const (
	noEligibleNode     = "no node in its datacenters and node pool takes new work"
	fitNeedsNodeAccess = "This token may not read nodes."
	noDevicePlugin     = "No node offers GPU devices. Load the plugin nomad-device-gpushare on the nodes, with unit = \"nvidia\" for nvidia/gpu, or ask with a `gpu` block."
	noNodeAllowed      = "The job's datacenters, node pool, drivers or constraints rule out every node that has cards. Loosen them."
	notTogether        = "Each `device` block fits a card, but no one node has the cards for all of them. Ask for less, or split the group."
)

func exhausted(dimension string, nodes int) string {
	if strings.HasPrefix(dimension, "devices") {
		dimension = "devices"
	}
	return fmt.Sprintf("%s exhausted on %s", dimension, plural.Count(nodes, "node"))
}

func ruledOut(constraint string, nodes int) string {
	// Nomad says this of a node that is like one which it has already ruled out.
	if constraint == "computed class ineligible" {
		return "its requirements rule out " + plural.Count(nodes, "node")
	}
	return fmt.Sprintf("%q rules out %s", constraint, plural.Count(nodes, "node"))
}

func fitsOn(nodes []string) string {
	return fmt.Sprintf("The cards of %s can hold its devices, once there is room.", some(nodes))
}

func mayFitOn(nodes []string) string {
	return fmt.Sprintf("It may fit on %s, but not all that it asks for can be judged here.", some(nodes))
}

func fitsOnlyOnClosed(nodes []string) string {
	return fmt.Sprintf("Only cards of %s can hold it, and they take no new tasks now. It waits until they do.", some(nodes))
}

func tooFewNodes(needed, able int) string {
	return fmt.Sprintf("With distinct_hosts it needs %d nodes, and only %d can hold it. Lower the group's count, or ask for less.", needed, able)
}

func noNodeHasDriver(driver string) string {
	return fmt.Sprintf("No node with cards has the driver %q. Set it up there, or use another.", driver)
}

func noNodeMeets(constraint string) string {
	return fmt.Sprintf("No node with cards meets the constraint %q. Change the job; Nomad itself adds one for a Consul `service` or for `vault`.", constraint)
}

func noSuchDevice(name string, offered []string) string {
	return fmt.Sprintf("No node that it may use offers %q. Ask for one of: %s.", name, strings.Join(offered, ", "))
}

func noCardMeets(name string) string {
	return fmt.Sprintf("No card meets the constraints in device %q. Loosen them.", name)
}

func largerThanAnyCard(name string, asked, largest int) string {
	return fmt.Sprintf("It asks for %d of %s, and the largest card that it may use has %d. Lower the count, or use one `device` block for each card.",
		asked, name, largest)
}

func moreCardsThanAnyNode(name string, asked, most int) string {
	return fmt.Sprintf("It asks for %d of %s, which is that many cards of one model, and no node that it may use has more than %d. Lower the count.", asked, name, most)
}

// Parts of messages.

// some names the first three.
func some(names []string) string {
	names = slices.Sorted(slices.Values(names))
	if len(names) > 3 {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:3], ", "), len(names)-3)
	}
	return strings.Join(names, ", ")
}
