// Package plural counts things in messages.
package plural

import "fmt"

// Count gives "1 card" or "2 cards".
func Count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}
