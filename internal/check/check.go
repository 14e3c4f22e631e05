// Package check finds the mistakes in job files before they are submitted, each with its line.
// It reads a file as Nomad would, and leaves the judgement of a task's config to internal/jobspec.
package check

import (
	"cmp"
	"fmt"
	"slices"
)

// Mistake has a Line of 0 if it is of a whole file, or of a flag.
type Mistake struct {
	File string
	Line int
	Text string
}

func (m Mistake) String() string {
	if m.Line == 0 {
		return m.File + ": " + m.Text
	}
	return fmt.Sprintf("%s:%d: %s", m.File, m.Line, m.Text)
}

// Checker takes the variables, then the jobs, and then a cluster if there is one.
type Checker struct {
	// Tasks counts those that have gpushare's driver or one of its devices.
	Tasks int
	// Skipped says what was not checked.
	Skipped []string

	files  []*file
	inputs map[string]*input
	needs  []need
	// unread is true if a job could not be parsed, so that its variables are not known.
	unread bool
}

// New returns a Checker with no variables.
func New() *Checker { return &Checker{inputs: map[string]*input{}} }

type file struct {
	*Checker
	name     string
	text     []byte
	mistakes []Mistake
	// inConfig is true while a `config` block is read.
	inConfig bool
}

func (c *Checker) newFile(name string, text []byte) *file {
	f := &file{Checker: c, name: name, text: text}
	c.files = append(c.files, f)
	return f
}

func (f *file) failf(line int, format string, args ...any) {
	f.mistakes = append(f.mistakes, Mistake{f.name, line, fmt.Sprintf(format, args...)})
}

func (c *Checker) skip(what string) {
	if !slices.Contains(c.Skipped, what) {
		c.Skipped = append(c.Skipped, what)
	}
}

// Unreadable records a file that could not be opened.
func (c *Checker) Unreadable(name string, cause error) {
	c.newFile(name, nil).failf(0, "%v", cause)
	c.unread = true
}

// ReadJob checks a file in HCL or JSON.
func (c *Checker) ReadJob(name string, text []byte) {
	f := c.newFile(name, text)
	body := f.parse()
	if body == nil {
		c.unread = true
		return
	}
	jobs := f.jobs(body)
	if len(jobs) != 1 {
		f.failf(0, "a file must have one `job`, and this has %d", len(jobs))
	}
	for _, job := range jobs {
		// A task directly under the job is a group of its own.
		for _, group := range append(job.all("group", "TaskGroups"), job) {
			for _, task := range group.all("task", "Tasks") {
				f.checkTask(job, group, task)
			}
		}
	}
}

// Mistakes are in the order of the files and their lines. One that a `dynamic` block repeats is there once.
func (c *Checker) Mistakes() (all []Mistake) {
	for name, in := range c.inputs {
		if !in.used && !c.unread {
			in.from.failf(in.line, "no job has a variable %q: declare it with `variable %[1]q {}`, or leave it out", name)
		}
	}
	for _, f := range c.files {
		slices.SortFunc(f.mistakes, func(a, b Mistake) int { return cmp.Or(cmp.Compare(a.Line, b.Line), cmp.Compare(a.Text, b.Text)) })
		f.mistakes = slices.Compact(f.mistakes)
		all = append(all, f.mistakes...)
	}
	return all
}
