// Package nudge wakes a goroutine without waiting for it.
package nudge

// Send is for a channel with room for one. Nudges that come before the reader looks count as one.
func Send(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
