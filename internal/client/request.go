// Package client runs a user's command, terminal or notebook on a share. It needs only
// Nomad's API and a token that may submit jobs to one namespace, and it builds for macOS.
package client

import (
	"cmp"
	"crypto/rand"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/gpushare/gpushare/internal/imageref"
	"github.com/gpushare/gpushare/internal/jobspec"
	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

// Kind is the name of one of the three commands.
type Kind string

// The kinds.
const (
	Run      Kind = "run"
	Shell    Kind = "shell"
	Notebook Kind = "notebook"
)

// Request is a command line, as it was typed.
type Request struct {
	Kind    Kind
	Command []string

	Name, Memory, Count, Pool, Image, RAM, CPU, User, Time, Priority, Dir, Network string
	Env, Volumes, Copy                                                             []string
	Preemptible                                                                    bool
	// Detach and Print leave the job with no client to read its output.
	Detach, Print bool
}

// Job is a Request that has been checked.
type Job struct {
	Request
	ID string
	// memory is 0 for the default share, and for "auto".
	memory, ram       size.MiB
	auto              bool
	cards, cores, mhz int
	env               []string
	volumes           []volume
	// needs are set by Place.
	needs []constraint
	// files is the archive of what -copy names, in base64.
	files string
	// device is how it asks for each card. It is the zero value where a `gpu` block asks.
	device device
}

type volume struct {
	name, target string
	readOnly     bool
}

const (
	// leastMHz is the least that anyone asks Nomad for, and more cores than a task of one card takes.
	leastMHz = 100
	// maxArg is Linux's limit for one argument or variable.
	maxArg = 128 << 10
)

var (
	identifier = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*$`)
	simpleName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$`)
)

// Check finds every mistake that needs no cluster.
func (q Request) Check() (*Job, error) {
	var r jobspec.Reader
	j := &Job{Request: q, ID: cmp.Or(q.Name, string(q.Kind)) + "-" + strings.ToLower(rand.Text()[:8])}
	if j.auto = strings.EqualFold(q.Memory, "auto"); !j.auto {
		j.memory = r.PositiveSize("-memory", q.Memory, 0)
	}
	j.Pool, j.Network = cmp.Or(q.Pool, model.DefaultPool), r.Choice("-network", q.Network, "host", "host", "bridge", "none")
	j.ram, j.cards = r.PositiveSize("-ram", q.RAM, 4*size.GiB), r.Whole("-count", q.Count, 1, 1, 64)
	r.Duration("-time", q.Time, 0)
	r.Whole("-priority", q.Priority, 0, 1, 100)
	j.readCPU(&r)
	j.readEnv(&r)
	j.readVolumes(&r)
	j.checkTexts(&r)
	switch {
	case q.Image != "":
		if _, err := imageref.Parse(q.Image, ""); err != nil {
			r.Failf("-image: %v", err)
		}
	case q.Kind == Run && len(q.Command) == 0:
		r.Failf("there is nothing to run: put a command after --, as in `gpushare run -memory 6GiB -- nvidia-smi`")
	}
	if q.Kind == Notebook && j.Network == "none" {
		r.Failf("a browser cannot reach a notebook with -network none: remove the flag")
	}
	return j, r.Err()
}

// readCPU takes 4 as cores, and 2000 or 2000MHz as Nomad's `cpu`.
func (j *Job) readCPU(r *jobspec.Reader) {
	number, inMHz := strings.CutSuffix(strings.ToLower(cmp.Or(j.CPU, "1000")), "mhz")
	switch n, err := strconv.Atoi(strings.TrimSpace(number)); {
	case err != nil || n < 1:
		r.Failf("-cpu = %q must be a number of cores, such as 4, or of MHz, such as 2000MHz", j.CPU)
	case inMHz || n >= leastMHz:
		j.mhz = n
	default:
		j.cores = n
	}
}

// readEnv takes a bare name as this shell's variable. The last value of a name counts.
func (j *Job) readEnv(r *jobspec.Reader) {
	for _, typed := range j.Env {
		name, value, found := strings.Cut(typed, "=")
		if !found {
			value, found = os.LookupEnv(name)
		}
		if !found || !identifier.MatchString(name) {
			r.Failf("-env = %.40q must be NAME=VALUE, or the NAME of a variable that is exported here", typed)
		}
		j.env = append(slices.DeleteFunc(j.env, func(pair string) bool { return strings.HasPrefix(pair, name+"=") }), name+"="+value)
	}
}

func (j *Job) readVolumes(r *jobspec.Reader) {
	for _, typed := range j.Volumes {
		name, rest, _ := strings.Cut(typed, ":")
		target, mode, _ := strings.Cut(rest, ":")
		if !simpleName.MatchString(name) || !strings.HasPrefix(target, "/") || !slices.Contains([]string{"", "ro", "rw"}, mode) {
			r.Failf("-volume = %q must name one of the nodes' host volumes and a path in the task, such as data:/data or data:/data:ro; for a folder of this machine, use -copy", typed)
		}
		j.volumes = append(j.volumes, volume{name, target, mode == "ro"})
	}
}

func (j *Job) checkTexts(r *jobspec.Reader) {
	for _, text := range slices.Concat(j.Command, j.env) {
		if !utf8.ValidString(text) || len(text) >= maxArg {
			r.Failf("%.40q cannot be passed on: an argument or variable must be UTF-8 text of under 128 KiB, so put it in a file and use -copy", text)
		}
	}
	for _, text := range append([]string{j.Image, j.User, j.Dir}, j.Volumes...) {
		if !isPlain(text) {
			r.Failf(`Nomad would change %q: use a name without "${", "%%{" and combining accents`, text)
		}
	}
	for _, name := range []string{cmp.Or(j.Name, j.Pool), j.Pool} {
		if !simpleName.MatchString(name) {
			r.Failf(`-name and -pool take up to 63 letters, digits, "-", "_" and ".": change %q`, name)
			break
		}
	}
}
