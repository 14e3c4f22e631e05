package jobspec

import "strings"

// readCompute gives Job.Compute.
func (g gpuBlock) readCompute(r *Reader, j Job) *float64 {
	if g.Compute == "" {
		return nil
	}
	part, percent, ok := parseFraction(g.Compute)
	switch {
	case strings.EqualFold(strings.TrimSpace(g.Compute), "idle"):
	// A bare 1 could be 1% or the whole.
	case ok && !percent && part >= 1 && part <= 100:
		r.Failf(`gpu.compute = %s lacks its sign: write "%.4g%%"`, shown(g.Compute), part)
	case !ok || part < 0.01 || part > 1:
		r.Failf(`gpu.compute = %s must be a part of the card's time from "1%%" to "100%%", or "idle" to run only in the gaps`, shown(g.Compute))
	case part == 1:
		return nil
	}
	if j.Request.Count == 0 {
		r.Failf("gpu.compute is for a task with a card: remove it, or remove `count = 0`")
	} else if !j.Limiter {
		r.Failf("gpu.compute needs the limiter: remove it, or remove `limiter = false`")
	}
	return &part
}
