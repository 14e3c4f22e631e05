package main

import (
	"errors"
	"flag"
	"fmt"
	"net/http"
	"os"
	"strconv"
	"strings"
	"time"
)

// serveArgument makes this program the server of the rows in sleep.go and wake.go.
const serveArgument = "serve-for-bench"

const streamedEvents, bulkMiB = 50_000, 256

func serve(args []string) error {
	flags := flag.NewFlagSet(serveArgument, flag.ExitOnError)
	load := flags.Duration("load", 0, "how long to wait before listening")
	if err := flags.Parse(args); err != nil {
		return err
	}
	time.Sleep(*load)

	port := os.Getenv("GPUSHARE_PORT")
	// The port is told so that the benchmark can also connect directly.
	http.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, port) })
	http.HandleFunc("/job", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, os.Getenv("NOMAD_JOB_ID")) })
	http.HandleFunc("/write/{files}", func(w http.ResponseWriter, r *http.Request) {
		if err := writeFiles(r.PathValue("files")); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
	})
	// An event is the size of a token in OpenAI's streaming API.
	http.Handle("/events", repeating([]byte("data: "+strings.Repeat("x", 248)+"\n\n"), streamedEvents))
	http.Handle("/bulk", repeating(make([]byte, 1<<20), bulkMiB))
	return http.ListenAndServe("127.0.0.1:"+port, nil)
}

func repeating(part []byte, times int) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for range times {
			if _, err := w.Write(part); err != nil {
				return
			}
			w.(http.Flusher).Flush()
		}
	}
}

// writeFiles puts so many empty files in the task's folder, twenty to a folder, as a Python environment has.
func writeFiles(count string) error {
	files, err := strconv.Atoi(count)
	for i := 0; i < files && err == nil; i++ {
		folder := fmt.Sprintf("/local/env/%d/%d", i/1000, i/20)
		err = errors.Join(os.MkdirAll(folder, 0o755), os.WriteFile(fmt.Sprint(folder, "/", i), nil, 0o644))
	}
	return err
}
