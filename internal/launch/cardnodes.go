package launch

import (
	"fmt"

	"github.com/gpushare/gpushare/internal/gpu"
)

// DeviceNodes names those without which CUDA cannot use the cards.
func DeviceNodes(cards []gpu.Card) []string {
	names := []string{"nvidiactl", "nvidia-uvm"}
	for _, card := range cards {
		names = append(names, fmt.Sprint("nvidia", card.Minor))
	}
	return names
}
