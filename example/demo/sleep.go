package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/gpushare/gpushare/internal/control"
	"github.com/gpushare/gpushare/internal/testbed/rig"
)

// serveArgument makes this program the chatbot, so that the demo needs no server on the machine.
const serveArgument = "serve-as-chatbot"

// serve listens once the workload has printed a line, as a real server does once its model is loaded.
func serve(workload []string) error {
	model := exec.Command(workload[0], workload[1:]...)
	model.Stderr = os.Stderr
	out, err := model.StdoutPipe()
	if err = errors.Join(err, model.Start()); err != nil {
		return err
	}
	if !bufio.NewScanner(out).Scan() {
		return model.Wait()
	}
	return http.ListenAndServe("127.0.0.1:"+os.Getenv("GPUSHARE_PORT"), http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, "Hello from start %s of the chatbot.\n", os.Getenv("GPUSHARE_ATTEMPT"))
	}))
}

func (s *story) wake(ctx context.Context) error {
	heading("6. A service sleeps, and a request wakes it")
	say("It has `sleep { port = \"http\", after = \"2s\" }`.")
	program := filepath.Join(filepath.Dir(s.workload), "chatbot")
	if err := rig.CopySelf(program); err != nil {
		return err
	}
	err := s.follow(ctx, rig.Job{
		Name: "chatbot", Type: "service", Group: "network {\nport \"http\" {}\n}",
		Config: fmt.Sprintf("command = %s\nargs = %s\ngpu {\nfraction = 0.5\n}\nsleep {\nport = \"http\"\nafter = \"2s\"\n}",
			rig.Quote(program), rig.List(serveArgument, s.workload, "use", mib(s.quarter()), "say", "loaded", "forever")),
	})
	if err != nil {
		return err
	}
	err = s.until(ctx, "the chatbot to fall asleep", func() bool {
		return s.heardFrom("chatbot") && len(s.allocs["chatbot"].Messages("Asleep")) > 0 &&
			slices.ContainsFunc(s.status.Cards, func(c control.Card) bool { return len(c.Asleep) > 0 })
	})
	if err != nil {
		return err
	}
	alloc, err := s.allocs["chatbot"].Full(ctx)
	if err != nil {
		return err
	}
	port := alloc.AllocatedResources.Shared.Ports[0]
	return ask(ctx, "http://"+net.JoinHostPort(port.HostIP, fmt.Sprint(port.Value)))
}

func ask(ctx context.Context, url string) error {
	say("Its share is free for others, but its port is still open. The demo asks it:")
	command("curl", url)
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	began := time.Now()
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	text, err := io.ReadAll(response.Body)
	fmt.Printf("  %s after %s: %s", response.Status, time.Since(began).Round(time.Millisecond), text)
	return err
}
