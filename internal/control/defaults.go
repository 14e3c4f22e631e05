package control

import (
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// Defaults of the agent's config that `gpushare doctor` must agree on when no
// driver is there to ask.
const (
	DefaultNVMLLibrary    = "libnvidia-ml.so.1"
	DefaultDevRoot        = "/dev"
	DefaultReservedMemory = "256MiB"
	DefaultUnifiedReserve = 8 * size.GiB
)

// DefaultKinds has the defaults of mig and unified_reserve.
var DefaultKinds = model.Kinds{UnifiedReserve: DefaultUnifiedReserve}
