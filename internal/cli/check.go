package cli

import (
	"context"
	"errors"
	"flag"
	"io"
	"io/fs"
	"os"
	"strings"

	"github.com/gpushare/gpushare/internal/check"
	"github.com/gpushare/gpushare/internal/plural"
)

func checkCommand() command {
	var variables, files []string
	var offline bool
	flags := func(_ *invocation, set *flag.FlagSet) {
		// findCommand has parsed the flags before the command's name once already.
		variables, files = nil, nil
		set.Func("var", "-var NAME=VALUE: Set an HCL variable; may repeat", func(pair string) error {
			if variables = append(variables, pair); strings.Index(pair, "=") < 1 {
				return errors.New("write NAME=VALUE")
			}
			return nil
		})
		repeated(set, &files, "var-file", "-var-file FILE: Set HCL variables from a file; may repeat")
		set.BoolVar(&offline, "offline", false, "-offline: Ask no cluster")
	}
	return command{
		name: "check", synopsis: "[flags] FILE...", arity: 1, more: true, remote: true, flags: []flagDef{flags},
		summary: "Find the mistakes in job files",
		about: "Names every mistake in the config of the jobs' gpushare tasks, with its line and\n" +
			"the node's own message, and exits with 1 if there is one. If Nomad answers, it\n" +
			"also names any size, pool or device that no card has. It submits nothing.\n" +
			"A FILE is HCL or JSON, and - is standard input.",
		run: func(in *invocation) error {
			c := check.New()
			readEach(c, files, c.ReadVariables)
			for _, pair := range variables {
				name, text, _ := strings.Cut(pair, "=")
				c.SetVariable(name, text)
			}
			readEach(c, in.words[1:], c.ReadJob)
			if offline {
				c.SkipCluster("-offline is set")
			} else {
				c.AskCluster(context.Background())
			}
			return printMistakes(in.out, c)
		},
	}
}

func readEach(c *check.Checker, names []string, take func(name string, text []byte)) {
	for _, name := range names {
		read := os.ReadFile
		if name == "-" {
			name, read = "<stdin>", func(string) ([]byte, error) { return io.ReadAll(os.Stdin) }
		}
		text, err := read(name)
		if failure, failed := errors.AsType[*fs.PathError](err); failed {
			c.Unreadable(name, failure.Err)
		} else {
			take(name, text)
		}
	}
}

func printMistakes(out *screen, c *check.Checker) error {
	mistakes := c.Mistakes()
	for _, m := range mistakes {
		out.line(plain("%s", m))
	}
	if len(mistakes) == 0 {
		out.line(plain("No mistakes in %s with gpushare's driver or devices.", plural.Count(c.Tasks, "task")))
	}
	if len(c.Skipped) > 0 {
		out.line(dim.of("Not checked: %s.", strings.Join(c.Skipped, "; ")))
	}
	if len(mistakes) > 0 {
		return errors.New(plural.Count(len(mistakes), "mistake"))
	}
	return nil
}
