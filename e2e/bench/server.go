package main

import (
	"fmt"
	"net/http"
	"os"
	"strings"
)

// serveArgument makes this program the server of the rows in sleep.go.
const serveArgument = "serve-for-bench"

const streamedEvents, bulkMiB = 50_000, 256

func serve() error {
	port := os.Getenv("GPUSHARE_PORT")
	// The port is told so that the benchmark can also connect directly.
	http.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, port) })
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
