package enforcer

import "time"

// Turns is a tenant's part in sharing a card's time.
type Turns struct{}

type turns struct{}

func (s *sampler) join(on *tenancy) { on.compute.readAt = time.Now() }

func (s *sampler) shareTime(time.Time) {}
