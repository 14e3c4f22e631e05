package usage

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

// Groupings are the values of Query.By. A store knows one node, so "node" gives it one row.
var Groupings = []string{"job", "task", "owner", "namespace", "card", "node"}

// Query asks about a window.
type Query struct {
	// Since is the window's length. It counts only if From is zero.
	Since time.Duration `json:"since_ns"`
	From  time.Time     `json:"from,omitzero"`
	// Until is the first moment after the window, or zero for a window that ends now.
	Until time.Time `json:"until,omitzero"`
	By    string    `json:"by"`
}

// Check says what is wrong with the query, in the words of the command line.
func (q Query) Check() error {
	switch {
	case !slices.Contains(Groupings, q.By):
		return fmt.Errorf("-by is %q: give one of %s", q.By, strings.Join(Groupings, ", "))
	case q.From.IsZero() && q.Since <= 0:
		return fmt.Errorf("-since is %s: give a length of time above zero, such as 12h or 7d", q.Since)
	}
	return nil
}

// Window ends now at the latest.
func (q Query) Window(now time.Time) (from, until time.Time) {
	until = earlier(cmp.Or(q.Until, now), now)
	return earlier(cmp.Or(q.From, until.Add(-q.Since)), until), until
}

func earlier(a, b time.Time) time.Time {
	if b.Before(a) {
		return b
	}
	return a
}
