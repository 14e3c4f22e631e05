package usage

import (
	"time"

	"github.com/gpushare/gpushare/internal/size"
)

// Report is what `gpushare usage -json` prints, so its JSON names are a promise.
type Report struct {
	From  time.Time `json:"from"`
	Until time.Time `json:"until"`
	By    string    `json:"by"`
	// Rows start with the one that booked most.
	Rows   []Row    `json:"rows"`
	Total  Figures  `json:"total"`
	Advice []Advice `json:"advice"`
	Idle   []Idler  `json:"idle"`
	Notes  []string `json:"notes"`
}

// Group has the names that Query.By tells apart, and no others.
type Group struct {
	Namespace string `json:"namespace,omitempty"`
	Job       string `json:"job,omitempty"`
	Task      string `json:"task,omitempty"`
	Owner     string `json:"owner,omitempty"`
	// Card is a UUID. It is empty for runs that held no card in the window.
	Card string `json:"card,omitempty"`
	// Node is set in a cluster's rows of nodes and of cards.
	Node string `json:"node,omitempty"`
}

// Row is one group of runs.
type Row struct {
	Group
	// CardIndex is set if the driver has that card now.
	CardIndex *int `json:"card_index,omitempty"`
	Figures
}

// Figures sum up some runs. Those that are nil were not measured.
type Figures struct {
	Runs int `json:"runs"`
	// Booked, Used and Waited count only the part inside the window.
	Booked float64  `json:"booked_gib_hours"`
	Used   *float64 `json:"used_gib_hours"`
	Waited float64  `json:"waited_seconds"`

	Peak *size.MiB `json:"peak_mib"`
	// Enough is the share that would have done for each run. It is nil if one ran short, and none shows what it takes.
	Enough *size.MiB `json:"enough_mib"`
	// Busy is the mean over the time that the runs held a share.
	Busy   *int `json:"busy_percent"`
	Yields int  `json:"yields"`
	// Outcomes counts the runs by the names in Outcomes, and leaves out zeros.
	Outcomes map[string]int `json:"outcomes"`
}
