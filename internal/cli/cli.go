// Package cli is the gpushare command line.
package cli

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/gpushare/gpushare/internal/client"
	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/version"
)

const (
	exitFailed  = 1
	exitUsage   = 2
	exitPartial = 3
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

	usage                           usageOptions
	stateDir, pool                  string
	configs                         []string
	json, csv, watch, help, version bool
	cluster, all                    bool
	job                             client.Request
}

// Run takes the arguments after the program's name, and returns the exit code.
func Run(args []string, stdout, stderr io.Writer) int {
	in := &invocation{out: newScreen(stdout), stderr: stderr}
	err := in.run(args)
	if err = errors.Join(in.out.flush(), err); err == nil {
		return 0
	}
	if exit, own := errors.AsType[exitError](err); own {
		return exit.code
	}
	_, _ = fmt.Fprintf(stderr, "gpushare: %s\n", harmless(err.Error()))
	if _, mistyped := errors.AsType[usageError](err); mistyped {
		_, _ = fmt.Fprintln(stderr, "Run `gpushare -help` for the commands and their flags.")
		return exitUsage
	}
	if errors.Is(err, errPartial) {
		return exitPartial
	}
	return exitFailed
}

func (in *invocation) run(args []string) error {
	if len(args) > 0 && args[0] == "help" {
		in.help, args = true, args[1:]
	}
	c, args := findCommand(args)
	if err := in.parse(c, args); err != nil {
		return err
	}
	switch {
	case in.version:
		return printVersion(in)
	case c.name == "" && len(in.words) > 1:
		return usagef("unknown command %q", in.words[1])
	case c.name == "":
		printOverview(in.out)
		return nil
	case in.help:
		c.printHelp(in.out)
		return nil
	}
	if in.all {
		c.arity--
	}
	if given := len(in.words) - 1; given < c.arity || given > c.arity && !c.more {
		return usagef("usage: gpushare %s", c.usage())
	}
	return c.run(in)
}

// findCommand returns the command and the other arguments. Flags may come before the command's name.
func findCommand(args []string) (command, []string) {
	for i, arg := range args {
		for _, c := range commands() {
			// In "-pool check set", the name "check" is a flag's value.
			if set := c.flagSet(new(invocation)); c.name == arg && set.Parse(args[:i]) == nil && set.NArg() == 0 {
				return c, slices.Concat(args[:i], args[i+1:])
			}
		}
	}
	return command{}, args
}

// parse accepts flags before, between and after the words, up to "--" or the start of a program.
func (in *invocation) parse(c command, args []string) error {
	set := c.flagSet(in)
	in.words = []string{c.name}
	for len(args) > 0 {
		taken := 1
		// A negative number is a wrong value, not an unknown flag.
		if _, err := strconv.ParseFloat(args[0], 64); err != nil {
			if err := set.Parse(args); err != nil {
				return c.explain(err)
			}
			parsed := args[:len(args)-set.NArg()]
			if args = set.Args(); c.program || len(args) == 0 || slices.Contains(parsed, "--") {
				taken = len(args)
			}
		}
		in.words, args = append(in.words, args[:taken]...), args[taken:]
	}
	set.Visit(func(f *flag.Flag) { in.flags = append(in.flags, f.Name) })
	return nil
}

// explain puts an error of the flag package in the command's terms.
func (c command) explain(err error) error {
	if name, unknown := strings.CutPrefix(err.Error(), "flag provided but not defined: "); unknown && c.name != "" {
		return usagef("%s has no %s flag; usage: gpushare %s", c.name, name, c.usage())
	}
	return usageError(err.Error())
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
