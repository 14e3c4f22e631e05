package check

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/agext/levenshtein"
	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"

	"github.com/gpushare/gpushare/internal/caps"
	"github.com/gpushare/gpushare/internal/jobspec"
	"github.com/gpushare/gpushare/internal/nomadplugin"
)

const driverName = "gpushare"

func (f *file) checkTask(job, group, task *item) {
	driver := task.text("driver")
	if driver != driverName && levenshtein.Distance(strings.ToLower(driver), driverName, nil) <= 2 {
		f.failf(task.first("driver").line, "there is no driver %q: did you mean %q?", driver, driverName)
		driver = driverName
	}
	devices := f.devicesOf(task, driver)
	if driver != driverName && len(devices) == 0 {
		return
	}
	f.Tasks++
	at := need{file: f, place: place{job.text("namespace"), job.text("region"), driver}}
	for _, d := range devices {
		f.needs = append(f.needs, at.ofDevice(d))
	}
	if driver != driverName {
		return
	}
	for _, stray := range task.all("gpu", "sleep") {
		f.failf(stray.line, "Nomad has no `%s` block in a task: move it into `config`", stray.key)
	}
	config := task.first("config")
	f.expand(config, task, len(devices) > 0)
	typed, _ := config.plain().(map[string]any)
	j, mistakes := jobspec.Preview(typed, networkOf(group), reservationsOf(devices))
	told := map[string]int{}
	for _, text := range mistakes {
		lines := linesOf(text, config)
		if strings.HasPrefix(text, "the `device` blocks") {
			lines = []int{devices[len(devices)-1].line}
		}
		f.failf(lines[told[text]%len(lines)], "%s", text)
		told[text]++
	}
	f.needs = append(f.needs, at.ofShare(j, config.first("gpu"), devices)...)
}

// networkOf gives what Nomad would tell the driver of a group's network.
func networkOf(group *item) (t nomadplugin.Task) {
	for _, network := range group.all("network", "Networks") {
		if mode := network.text("mode"); mode != "" && mode != "host" {
			t.Network.Namespace = mode
		}
		for _, port := range network.all("port", "DynamicPorts", "ReservedPorts") {
			t.Ports = append(t.Ports, nomadplugin.Port{Label: cmp.Or(port.label, port.text("Label"))})
		}
	}
	return t
}

// nodeVariable matches the names that Nomad defines for a config.
var nodeVariable = regexp.MustCompile(`^((NOMAD|CONSUL|VAULT)_.*|attr|meta|node|env|secret)$`)

// expand replaces each ${...} in a config's strings, as Nomad does on the node.
func (f *file) expand(config, task *item, hasDevices bool) {
	known := map[string]cty.Value{
		"NOMAD_TASK_DIR": cty.StringVal("/local"), "NOMAD_ALLOC_DIR": cty.StringVal("/alloc"), "NOMAD_SECRETS_DIR": cty.StringVal("/secrets"),
	}
	for _, v := range task.first("env").inner {
		name, _, dotted := strings.Cut(v.key, ".")
		known[name] = cty.DynamicVal
		if text, _ := jobspec.Text(v.value); !dotted && text != jobspec.Unknown && !strings.Contains(text, "${") {
			known[name] = cty.StringVal(text)
		}
	}
	anyName := slices.ContainsFunc(task.all("template", "Templates"), func(t *item) bool { return t.text("env", "Envvars") == "true" })
	config.walk("", func(key string, part *item) {
		text, _ := part.value.(string)
		if !strings.Contains(text, "${") && !strings.Contains(text, "%{") || strings.HasPrefix(key, "dynamic.") {
			return
		}
		part.value = jobspec.Unknown
		expr, problems := hclsyntax.ParseTemplate([]byte(text), "", hcl.InitialPos)
		if problems == nil {
			for _, path := range expr.Variables() {
				name := path.RootName()
				ofDevice := hasDevices && (name == "GPUSHARE_MEMORY_MIB" || name == "NVIDIA_VISIBLE_DEVICES" || caps.IsCap(name))
				if _, set := known[name]; set {
					continue
				}
				if !anyName && !ofDevice && !nodeVariable.MatchString(name) {
					f.failf(part.line, "%s has ${%s}, which Nomad does not know: put quotes around text, write $%[2]s for a shell's variable, or set it in `env`", key, name)
					return
				}
				known[name] = cty.DynamicVal
			}
			var value cty.Value
			if value, problems = expr.Value(&hcl.EvalContext{Variables: known, Functions: functions()}); problems == nil {
				*part = *itemOf(part.key, value, nil, part.line)
				return
			}
		}
		f.failf(part.line, `Nomad cannot expand %s on the node (%s): to keep a "${" or "%%{" as text, write "$$${" or "%%%%%%{" in HCL`, key, problems[0].Summary)
	})
}

var (
	quoted     = regexp.MustCompile(`"(\\.|[^"\\])*"`)
	word       = regexp.MustCompile(`[\pL\w-]+(\.[\pL\w-]+)*`)
	firstValue = regexp.MustCompile(quoted.String() + `|= ([-0-9.]+)`)
)

// linesOf finds where a message belongs: at the first key that it names and the config has, and there
// at the first value that it quotes. There are several lines if a list or a repeated block has the same mistake again.
func linesOf(message string, config *item) (lines []int) {
	parts := map[string][]*item{}
	config.walk("", func(key string, part *item) {
		parts[key] = append(parts[key], part)
		if rest, plural := strings.CutPrefix(key, "mounts"); plural {
			parts["mount"+rest] = append(parts["mount"+rest], part)
		}
	})
	named := []*item{config}
	for _, key := range word.FindAllString(quoted.ReplaceAllString(message, ""), -1) {
		for parts[key] == nil && strings.Contains(key, ".") {
			key = key[:strings.LastIndex(key, ".")]
		}
		if parts[key] != nil {
			named = parts[key]
			break
		}
	}
	value := strings.TrimPrefix(firstValue.FindString(message), "= ")
	if unquoted, err := strconv.Unquote(value); err == nil {
		value = unquoted
	}
	(&item{inner: named}).walk("", func(_ string, part *item) {
		text, _ := jobspec.Text(part.value)
		if value != "" && (text == value || part.key == value || slices.Contains(strings.Split(text, ":"), value)) {
			lines = append(lines, part.line)
		}
	})
	if lines == nil {
		for _, part := range named {
			lines = append(lines, part.line)
		}
	}
	return slices.Compact(lines)
}
