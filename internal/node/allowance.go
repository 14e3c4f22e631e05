package node

import (
	"cmp"

	"github.com/gpushare/gpushare/internal/caps"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// allowance is the job's, or else the node's, or else goes by the cards.
func (t *Task) allowance(cards []model.Card) size.MiB {
	return caps.Allowance(cmp.Or(t.Job.ContextAllowance, t.node.config.ContextAllowance), cards, t.Grant.Limit)
}
