// Command demo is `make demo`: a throwaway Nomad cluster on this machine, in
// which jobs share a card, one is refused and one waits, one goes round the
// limiter and is stopped, its victim is rerun, and a service sleeps and wakes.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/term"
)

const (
	nomadsUsualPort = 4646
	// patience turns a hang into an error, on the slowest machine.
	patience = 5 * time.Minute
)

var errInterrupted = errors.New("interrupted")

type options struct {
	stay, simulated bool
	port            int
	metrics         string
}

func main() {
	if len(os.Args) > 2 && os.Args[1] == serveArgument {
		fmt.Fprintln(os.Stderr, serve(os.Args[2:]))
		os.Exit(1)
	}
	var o options
	flag.BoolVar(&o.stay, "stay", onTerminal(), "keep Nomad up until Ctrl-C, for its UI and your own jobs; on by default on a terminal")
	flag.BoolVar(&o.simulated, "simulated", false, "use simulated cards even if the machine has real ones")
	flag.IntVar(&o.port, "port", nomadsUsualPort, "the port of Nomad's UI, if it is free; 0 for any")
	flag.StringVar(&o.metrics, "metrics", "", "serve the driver's Prometheus metrics at this address, such as 127.0.0.1:9464")
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "Usage: make demo [ARGS='-stay=false -simulated']")
		flag.PrintDefaults()
	}
	flag.Parse()
	if flag.NArg() > 0 {
		fmt.Fprintf(os.Stderr, "demo: %q is not a flag\n", flag.Arg(0))
		flag.Usage()
		os.Exit(2)
	}

	// The signals stay caught until the end, so that a second Ctrl-C cannot cut the cleaning short.
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT)
	defer stop()
	// Nor can a reader that has gone, as in `make demo | head`.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	switch err := run(ctx, o); {
	case errors.Is(err, errInterrupted):
		os.Exit(128 + int(syscall.SIGINT))
	case err != nil:
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func onTerminal() bool { return term.IsTerminal(int(os.Stdout.Fd())) }

func run(ctx context.Context, o options) error {
	if os.Geteuid() != 0 {
		return errors.New("a Nomad client needs root: run `make demo`, which asks for it")
	}
	s := new(stage)
	err := s.show(ctx, o)
	interrupted := err != nil && ctx.Err() != nil
	heading("Cleaning up")
	if left := s.close(); left != nil {
		return errors.Join(err, fmt.Errorf("cleaning up: %w", left))
	}
	say("Nomad has stopped, and the demo's files are gone.")
	if interrupted {
		return errInterrupted
	}
	return err
}

func (s *stage) show(ctx context.Context, o options) error {
	limited, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	heading("gpushare: Nomad jobs that share a GPU")
	if err := s.open(limited, o); err != nil {
		return err
	}
	if err := newStory(s).tell(limited); err != nil {
		return err
	}
	if !o.stay {
		say("\nTo keep Nomad up, for these links and your own jobs: make demo ARGS=-stay")
		return nil
	}
	if err := s.invite(); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}
