package nomadplugin

import (
	"bytes"
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"google.golang.org/grpc"

	"github.com/gpushare/gpushare/internal/nomadplugin/pb"
)

// Exec is a command to run inside a task.
type Exec struct {
	Command        []string
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	TTY            bool
	// Script is true for a script check or a template's script, and false for a person's `nomad alloc exec`.
	Script bool
	// Resize carries the terminal's rows and columns.
	Resize <-chan [2]uint16
}

// oneShotLimit bounds each stream of a script check, far below gRPC's 4 MiB a message.
const oneShotLimit = 64 << 10

func (s *driverServer) ExecTask(ctx context.Context, r *pb.ExecRequest) (*pb.ExecReply, error) {
	if timeout := r.GetTimeout().AsDuration(); timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	var stdout, stderr head
	exit, err := s.driver.Exec(ctx, r.GetId(), Exec{Command: r.GetCommand(), Stdin: &bytes.Reader{}, Stdout: &stdout, Stderr: &stderr, Script: true})
	return &pb.ExecReply{Stdout: stdout, Stderr: stderr, Exit: exit.wire()}, err
}

// head keeps the start of what is written to it.
type head []byte

func (h *head) Write(p []byte) (int, error) {
	*h = append(*h, p[:min(len(p), oneShotLimit-len(*h))]...)
	return len(p), nil
}

// exitLinger keeps a stream open after its exit code. Nomad closes the user's connection when input
// arrives for a stream that has ended, and drops what it has not yet passed on. A client returns
// with the exit code, so it does not wait for this.
const exitLinger = 500 * time.Millisecond

type execStream = grpc.BidiStreamingServer[pb.ExecInput, pb.ExecOutput]

func (s *driverServer) ExecTaskStreaming(stream execStream) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	setup := first.GetSetup()
	if setup == nil {
		return errors.New("an exec stream must start with its setup")
	}

	stdin, feed := io.Pipe()
	resize := make(chan [2]uint16, 1)
	go receiveInput(stream, feed, resize)

	var sending sync.Mutex
	output := func(wrap func(*pb.Chunk) *pb.ExecOutput) io.Writer {
		return writerFunc(func(p []byte) (int, error) {
			sending.Lock()
			defer sending.Unlock()
			return len(p), stream.Send(wrap(&pb.Chunk{Data: p}))
		})
	}
	exit, err := s.driver.Exec(stream.Context(), setup.GetId(), Exec{
		Command: setup.GetCommand(), TTY: setup.GetTty(), Stdin: stdin, Resize: resize,
		Stdout: output(func(c *pb.Chunk) *pb.ExecOutput { return &pb.ExecOutput{Stdout: c} }),
		Stderr: output(func(c *pb.Chunk) *pb.ExecOutput { return &pb.ExecOutput{Stderr: c} }),
	})
	_ = stdin.Close() // later input is dropped
	if err != nil {
		return err
	}
	defer time.Sleep(exitLinger)
	return stream.Send(&pb.ExecOutput{Exited: true, Exit: exit.wire()})
}

func receiveInput(stream execStream, stdin *io.PipeWriter, resize chan [2]uint16) {
	defer func() { _ = stdin.Close() }()
	for {
		in, err := stream.Recv()
		if err != nil {
			return
		}
		if size := in.GetSize(); size != nil {
			select {
			case <-resize: // only the latest size matters
			default:
			}
			resize <- [2]uint16{uint16(size.GetHeight()), uint16(size.GetWidth())}
		}
		if data := in.GetStdin().GetData(); len(data) > 0 {
			_, _ = stdin.Write(data) // a command need not read its input
		}
		if in.GetStdin().GetClose() {
			_ = stdin.Close()
		}
	}
}

type writerFunc func([]byte) (int, error)

func (w writerFunc) Write(p []byte) (int, error) { return w(p) }
