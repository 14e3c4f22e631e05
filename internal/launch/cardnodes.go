package launch

import (
	"fmt"
	"slices"

	"github.com/gpushare/gpushare/internal/gpu"
)

// DeviceNodes names, under dev_root, those without which CUDA cannot use the cards. A MIG instance has its parent's and two of its own.
func DeviceNodes(cards []gpu.Card) []string {
	names := []string{"nvidiactl", "nvidia-uvm"}
	for _, card := range cards {
		if name := fmt.Sprint("nvidia", card.Minor); !slices.Contains(names, name) {
			names = append(names, name)
		}
		if card.IsInstance() {
			names = append(names, card.MIG.Caps[0].Node(), card.MIG.Caps[1].Node())
		}
	}
	return names
}
