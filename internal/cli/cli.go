// Package cli is the gpushare command line.
package cli

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/version"
)

const (
	exitFailed = 1
	exitUsage  = 2
)

// usageError is a mistake in the command line itself.
type usageError string

func (e usageError) Error() string { return string(e) }

func usagef(format string, args ...any) error { return usageError(fmt.Sprintf(format, args...)) }

// invocation is a parsed command line.
type invocation struct {
	out    *screen
	stderr io.Writer
	words  []string // the command and its arguments
	flags  []string // the names of those given

	stateDir, pool, since, by       string
	configs                         []string
	json, csv, watch, help, version bool
	cluster, all                    bool
}

// Run takes the arguments after the program's name, and returns the exit code.
func Run(args []string, stdout, stderr io.Writer) int {
	in := &invocation{out: newScreen(stdout), stderr: stderr}
	err := in.parse(args)
	if err == nil {
		err = in.run()
	}
	if err = errors.Join(in.out.flush(), err); err == nil {
		return 0
	}
	_, _ = fmt.Fprintf(stderr, "gpushare: %s\n", harmless(err.Error()))
	if _, mistyped := errors.AsType[usageError](err); mistyped {
		_, _ = fmt.Fprintln(stderr, "Run `gpushare -help` for the commands and their flags.")
		return exitUsage
	}
	return exitFailed
}

// flagSet has the flags of all commands, as they may come before the command's name.
// A flag's usage is its two columns in the help.
func (in *invocation) flagSet() *flag.FlagSet {
	set := flag.NewFlagSet("gpushare", flag.ContinueOnError)
	set.SetOutput(io.Discard)
	set.StringVar(&in.stateDir, "state-dir", os.Getenv("GPUSHARE_STATE_DIR"), "-state-dir DIR: The driver's state_dir")
	set.StringVar(&in.pool, "pool", "default", `-pool P: The pool to change (default: the one named "default")`)
	set.StringVar(&in.since, "since", "7d", "-since TIME: How far back to count, such as 12h, 7d or 4w (default 7d)")
	set.StringVar(&in.by, "by", "job", "-by WHAT: One row for each job, task, owner, namespace or card (default job)")
	set.BoolVar(&in.all, "all", false, "-all: Every service on this node, in place of JOB")
	set.BoolVar(&in.cluster, "cluster", false, "-cluster: Show every node, through Nomad's API")
	set.BoolVar(&in.csv, "csv", false, "-csv: Print CSV, for a spreadsheet")
	set.BoolVar(&in.json, "json", false, "-json: Print JSON")
	set.BoolVar(&in.watch, "watch", false, "-watch: Keep updating, until Ctrl-C; with -json, one line each")
	set.BoolVar(&in.help, "help", false, "")
	set.BoolVar(&in.help, "h", false, "")
	set.BoolVar(&in.version, "version", false, "")
	set.Func("config", "-config PATH: Agent config file or folder; may repeat (default "+defaultConfig+")", func(path string) error {
		in.configs = append(in.configs, path)
		return nil
	})
	return set
}

// parse accepts flags before, between and after the words.
func (in *invocation) parse(args []string) error {
	set := in.flagSet()
	for len(args) > 0 {
		// A negative number is a wrong value, not an unknown flag.
		if _, err := strconv.ParseFloat(args[0], 64); err != nil {
			if err := set.Parse(args); err != nil {
				return usageError(err.Error())
			}
			args = set.Args()
		}
		if len(args) > 0 {
			in.words, args = append(in.words, args[0]), args[1:]
		}
	}
	set.Visit(func(f *flag.Flag) { in.flags = append(in.flags, f.Name) })
	return nil
}

func (in *invocation) run() error {
	if len(in.words) > 0 && in.words[0] == "help" {
		in.help, in.words = true, in.words[1:]
	}
	if in.version {
		return printVersion(in)
	}
	if len(in.words) == 0 {
		printOverview(in.out)
		return nil
	}
	all := commands()
	i := slices.IndexFunc(all, func(c command) bool { return c.name == in.words[0] })
	if i < 0 {
		return usagef("unknown command %q", in.words[0])
	}
	c := all[i]
	if in.help {
		c.printHelp(in.out)
		return nil
	}
	for _, name := range in.flags {
		if name != "state-dir" && !slices.Contains(c.flags, name) {
			return usagef("%s has no -%s flag; usage: gpushare %s", c.name, name, c.usage())
		}
	}
	if in.all {
		c.arity--
	}
	if len(in.words) != 1+c.arity {
		return usagef("usage: gpushare %s", c.usage())
	}
	return c.run(in)
}

func (in *invocation) client() control.Client {
	return control.Client{StateDir: cmp.Or(in.stateDir, control.DefaultStateDir)}
}

func printVersion(in *invocation) error {
	in.out.line(plain("gpushare %s", version.Number))
	return nil
}

func setRuns(in *invocation) error {
	if err := checkSetting(in.words[1]); err != nil {
		return err
	}
	runs, err := strconv.Atoi(in.words[2])
	if err != nil || runs < 1 {
		return usagef("runs-per-card is %q: give a whole number of 1 or more, or use `gpushare unset runs-per-card` to return to the agent's config", in.words[2])
	}
	if err := in.client().SetRunsPerCard(in.pool, runs); err != nil {
		return err
	}
	in.out.line(plain("Pool %q now has runs-per-card %d. Running tasks keep their shares.", in.pool, runs))
	return nil
}

func unsetRuns(in *invocation) error {
	if err := checkSetting(in.words[1]); err != nil {
		return err
	}
	if err := in.client().SetRunsPerCard(in.pool, 0); err != nil {
		return err
	}
	in.out.line(plain("Pool %q now takes runs-per-card from the agent's config.", in.pool))
	return nil
}

// checkSetting also accepts the spelling of the agent's config.
func checkSetting(name string) error {
	if name != "runs-per-card" && name != "runs_per_card" {
		return usagef("unknown setting %q: only runs-per-card can change while the agent runs", name)
	}
	return nil
}

func drain(in *invocation) error {
	if err := in.client().SetDrained(in.words[1], true); err != nil {
		return err
	}
	in.out.line(plain("Card %s takes no new tasks; running ones finish. To reopen it: gpushare undrain %[1]s", in.words[1]))
	return nil
}

func undrain(in *invocation) error {
	if err := in.client().SetDrained(in.words[1], false); err != nil {
		return err
	}
	in.out.line(plain("Card %s is no longer drained.", in.words[1]))
	return nil
}

func release(in *invocation) error {
	if err := in.client().Release(in.words[1]); err != nil {
		return err
	}
	in.out.line(plain("Card %s is drained and NVML is shut down, so no card is watched. Within two minutes, run:", in.words[1]))
	in.out.line(plain("  nvidia-smi --gpu-reset -i %s", in.words[1]))
	in.out.line(plain("  gpushare undrain %s", in.words[1]))
	return nil
}
