package main

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"strings"
	"time"

	"golang.org/x/term"
)

const (
	nameWidth = len("latecomer")
	// Longer lines are hard to read, however wide the terminal.
	widestLine  = 110
	readingTime = 2 * time.Second
)

// style is the parameter of a terminal's SGR sequence.
type style string

const (
	plain style = "0"
	bold  style = "1"
	red   style = "31"
	green style = "32"
	cyan  style = "36"
)

func (s style) of(text string) string {
	if !onTerminal() || os.Getenv("NO_COLOR") != "" || os.Getenv("TERM") == "dumb" {
		return text
	}
	return "\x1b[" + string(s) + "m" + text + "\x1b[m"
}

func heading(format string, args ...any) { fmt.Printf("\n%s\n", bold.of(fmt.Sprintf(format, args...))) }

func say(format string, args ...any) { fmt.Println(wrap(fmt.Sprintf(format, args...), 0)) }

func event(job string, colour style, message string) {
	lead := fmt.Sprintf("  %-*s  ", nameWidth, job)
	fmt.Println(cyan.of(lead) + colour.of(wrap(message, len(lead))))
}

var needsNoQuotes = regexp.MustCompile(`^[\w./:=-]+$`)

// command prints a line to paste into a shell.
func command(words ...string) {
	for i, word := range words {
		if !needsNoQuotes.MatchString(word) {
			words[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	fmt.Println("  " + cyan.of(strings.Join(words, " ")))
}

// wrap breaks text that starts at this column to fit a terminal.
func wrap(text string, column int) string {
	width, _, err := term.GetSize(int(os.Stdout.Fd()))
	if err != nil || width == 0 {
		return text
	}
	lines := []string{""}
	for _, word := range strings.SplitAfter(text, " ") {
		if last := lines[len(lines)-1]; last != "" && column+len(last+word) > min(width, widestLine) {
			lines = append(lines, "")
		}
		lines[len(lines)-1] += word
	}
	return strings.Join(lines, "\n"+strings.Repeat(" ", column))
}

// pause gives a person time to read.
func pause(ctx context.Context) {
	if onTerminal() {
		sleep(ctx, readingTime)
	}
}

// sleep returns false if the context ended first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
