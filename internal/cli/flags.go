package cli

import (
	"flag"
	"io"
	"os"

	"github.com/gpushare/gpushare/internal/control"
)

// flagDef adds flags to a command's set. A flag's usage is its two columns in the help, with ": " between them.
type flagDef func(*invocation, *flag.FlagSet)

func (c command) flagSet(in *invocation) *flag.FlagSet {
	set := flag.NewFlagSet(c.name, flag.ContinueOnError)
	set.SetOutput(io.Discard)
	set.BoolVar(&in.help, "help", in.help, "")
	set.BoolVar(&in.help, "h", in.help, "")
	set.BoolVar(&in.version, "version", false, "")
	if !c.remote {
		set.StringVar(&in.stateDir, "state-dir", os.Getenv("GPUSHARE_STATE_DIR"),
			"-state-dir DIR: The driver's state_dir (default $GPUSHARE_STATE_DIR, else "+control.DefaultStateDir+")")
	}
	for _, define := range c.flags {
		define(in, set)
	}
	return set
}

// repeated defines a flag that may be given more than once.
func repeated(set *flag.FlagSet, list *[]string, name, usage string) {
	set.Func(name, usage, func(value string) error {
		*list = append(*list, value)
		return nil
	})
}

func clusterFlag(in *invocation, set *flag.FlagSet) {
	set.BoolVar(&in.cluster, "cluster", false, "-cluster: Show every node, through Nomad's API")
}

func jsonFlag(in *invocation, set *flag.FlagSet) {
	set.BoolVar(&in.json, "json", false, "-json: Print JSON")
}

func watchFlag(in *invocation, set *flag.FlagSet) {
	set.BoolVar(&in.watch, "watch", false, "-watch: Keep updating, until Ctrl-C; with -json, one line each")
}

func poolFlag(in *invocation, set *flag.FlagSet) {
	set.StringVar(&in.pool, "pool", "default", `-pool P: The pool to change (default: the one named "default")`)
}

func allFlag(in *invocation, set *flag.FlagSet) {
	set.BoolVar(&in.all, "all", false, "-all: Every service on this node, in place of JOB")
}

func configFlag(in *invocation, set *flag.FlagSet) {
	repeated(set, &in.configs, "config", "-config PATH: Agent config file or folder; may repeat (default "+defaultConfig+")")
}
