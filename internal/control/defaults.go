package control

// Defaults of the agent's config that `gpushare doctor` must agree on when no
// driver is there to ask.
const (
	DefaultNVMLLibrary    = "libnvidia-ml.so.1"
	DefaultDevRoot        = "/dev"
	DefaultReservedMemory = "256MiB"
)
