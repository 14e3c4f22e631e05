package jobspec

import (
	"time"

	"github.com/gpushare/gpushare/internal/usage"
)

// usageBlock makes a task a question, which the driver answers itself. `gpushare usage -cluster` writes it.
type usageBlock struct {
	From string `json:"from"`
	To   string `json:"to"`
	By   string `json:"by"`
}

func (b Block) readUsage(devices int) (Job, error) {
	var r Reader
	moment := func(key, text string) time.Time {
		t, err := time.Parse(time.RFC3339, text)
		if err != nil || t.IsZero() {
			r.Failf(`%s = %.40q must be a time such as "2027-01-31T09:00:00Z"`, key, text)
		}
		return t
	}
	q := usage.Query{From: moment("usage.from", b.Usage.From), By: r.Choice("usage.by", b.Usage.By, "job", usage.Groupings...)}
	if b.Usage.To != "" {
		q.Until = moment("usage.to", b.Usage.To)
	}
	if devices > 0 || b.Command != "" || b.Image != "" || b.GPU != nil || b.Sleep != nil {
		r.Failf("a task with a `usage` block runs nothing and has no card: remove `command`, `image`, `gpu`, `sleep` and any `device` block")
	}
	return Job{Usage: &q}, r.Err()
}
