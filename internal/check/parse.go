package check

import (
	"bytes"
	"cmp"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/hashicorp/hcl/v2/json"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/function"

	"github.com/gpushare/gpushare/internal/jobspec"
)

// This file turns a file into a tree, as `nomad job run` does before it submits the job.

// parse returns nil if the file's syntax is wrong.
func (f *file) parse() hcl.Body {
	f.text = bytes.TrimPrefix(f.text, []byte("\ufeff"))
	for i, line := range bytes.Split(f.text, []byte("\n")) {
		if !utf8.Valid(line) || bytes.Contains(line, []byte{0}) {
			f.failf(i+1, "this is not UTF-8 text, which Nomad needs: save the file as UTF-8")
			return nil
		}
	}
	var parsed *hcl.File
	var problems hcl.Diagnostics
	if bytes.HasPrefix(bytes.TrimSpace(f.text), []byte("{")) {
		parsed, problems = json.Parse(f.text, f.name)
	} else {
		parsed, problems = hclsyntax.ParseConfig(f.text, f.name, hcl.InitialPos)
	}
	if f.tell(problems) {
		return nil
	}
	return parsed.Body
}

// tell records HCL's own complaints, and reports whether there were any.
func (f *file) tell(problems hcl.Diagnostics) bool {
	for _, p := range problems {
		f.failf(cmp.Or(p.Subject, &hcl.Range{}).Start.Line, "%s", sentence(p))
	}
	return len(problems) > 0
}

func sentence(p *hcl.Diagnostic) string {
	return p.Summary + ": " + strings.Join(strings.Fields(p.Detail), " ")
}

// literals reads a body that has no variables, functions or blocks: a JSON job, or a file of variables.
func (f *file) literals(body hcl.Body) (hcl.Attributes, map[string]cty.Value) {
	attributes, problems := body.JustAttributes()
	f.tell(problems)
	values := map[string]cty.Value{}
	for name, a := range attributes {
		values[name] = f.eval(a.Expr, nil)
	}
	return attributes, values
}

// jobs has more or fewer than one only by mistake.
func (f *file) jobs(body hcl.Body) []*item {
	top := &item{line: 1}
	if native, isHCL := body.(*hclsyntax.Body); isHCL {
		scope := f.scopeOf(native)
		for _, b := range native.Blocks {
			if b.Type == "job" {
				top.inner = append(top.inner, f.blocks(b, scope)...)
			}
		}
		return top.inner
	}
	attributes, values := f.literals(body)
	for name, a := range attributes {
		top.inner = append(top.inner, itemOf(name, values[name], a.Expr, a.Range.Start.Line))
	}
	// `nomad job inspect` puts the job under "Job", and the API gives it bare.
	if top.all("TaskGroups") != nil {
		return []*item{top}
	}
	return top.all("Job")
}

// blocks returns the block or, for a dynamic one, those that it stands for.
func (f *file) blocks(b *hclsyntax.Block, scope *hcl.EvalContext) (made []*item) {
	if b.Type != "dynamic" || f.inConfig {
		return []*item{f.block(b.Type, b.Labels, b, scope)}
	}
	each := b.Body.Attributes["for_each"]
	if each == nil || len(b.Labels) != 1 || len(b.Body.Blocks) != 1 || b.Body.Blocks[0].Type != "content" {
		f.failf(b.TypeRange.Start.Line, "a `dynamic` block needs one label, `for_each` and one `content` block")
		return nil
	}
	iterator := b.Labels[0]
	if a := b.Body.Attributes["iterator"]; a != nil {
		iterator = hcl.ExprAsKeyword(a.Expr)
	}
	add := func(key, value cty.Value) {
		inner := scope.NewChild()
		inner.Variables = map[string]cty.Value{iterator: cty.ObjectVal(map[string]cty.Value{"key": key, "value": value})}
		var labels []string
		if a := b.Body.Attributes["labels"]; a != nil {
			for _, label := range itemOf("", f.eval(a.Expr, inner), nil, 0).inner {
				text, _ := jobspec.Text(label.value)
				labels = append(labels, text)
			}
		}
		made = append(made, f.block(b.Labels[0], labels, b.Body.Blocks[0], inner))
	}
	switch values := f.eval(each.Expr, scope); {
	case !values.IsKnown():
		add(cty.DynamicVal, cty.DynamicVal)
	case values.IsNull() || !values.CanIterateElements():
		f.failf(each.SrcRange.Start.Line, "for_each must be a list or a map")
	default:
		for key, value := range values.Elements() {
			add(key, value)
		}
	}
	return made
}

func (f *file) block(key string, labels []string, b *hclsyntax.Block, scope *hcl.EvalContext) *item {
	if key == "config" && !f.inConfig {
		f.inConfig = true
		defer func() { f.inConfig = false }()
	}
	it := &item{kind: block, key: key, label: strings.Join(labels, "."), line: b.TypeRange.Start.Line}
	for _, name := range slices.Sorted(maps.Keys(b.Body.Attributes)) {
		a := b.Body.Attributes[name]
		inner := itemOf(name, f.eval(a.Expr, scope), a.Expr, a.SrcRange.Start.Line)
		// Nomad sends `ulimit = {...}` as it does `ulimit {...}`, and leaves out a null.
		if inner.kind == object {
			inner.kind = block
		}
		if inner.kind != scalar || inner.value != nil {
			it.inner = append(it.inner, inner)
		}
	}
	for _, inner := range b.Body.Blocks {
		it.inner = append(it.inner, f.blocks(inner, scope)...)
	}
	return it
}

// eval gives an unknown value for a mistake, so that the mistake is told once. With no scope, the expression must be a literal.
func (f *file) eval(expr hcl.Expression, scope *hcl.EvalContext) cty.Value {
	if scope != nil {
		scope = f.complete(expr.(hclsyntax.Expression), scope)
	}
	value, problems := expr.Value(scope)
	if f.tell(problems) {
		return cty.DynamicVal
	}
	return value
}

// complete defines what an expression uses and its scope lacks. As in Nomad, such a name becomes the text "${name}", for the node to expand.
func (f *file) complete(expr hclsyntax.Expression, outer *hcl.EvalContext) *hcl.EvalContext {
	scope := outer.NewChild()
	scope.Variables, scope.Functions = map[string]cty.Value{}, map[string]function.Function{}
	free := map[hcl.Range]bool{}
	for _, name := range expr.Variables() {
		free[name[0].SourceRange()] = !defines(outer, name.RootName())
	}
	_ = hclsyntax.VisitAll(expr, func(node hclsyntax.Node) hcl.Diagnostics {
		switch node := node.(type) {
		case *hclsyntax.ScopeTraversalExpr:
			if at := node.Traversal[0].SourceRange(); free[at] {
				text := "${" + string(node.SrcRange.SliceBytes(f.text)) + "}"
				node.Traversal, scope.Variables[text] = hcl.Traversal{hcl.TraverseRoot{Name: text, SrcRange: at}}, cty.StringVal(text)
			}
		case *hclsyntax.FunctionCallExpr:
			if _, known := functions()[node.Name]; !known {
				scope.Functions[node.Name] = unknownFunction()
				f.skip("what " + node.Name + "() returns")
			}
		}
		return nil
	})
	return scope
}

func defines(scope *hcl.EvalContext, name string) bool {
	if scope == nil {
		return false
	}
	_, defined := scope.Variables[name]
	return defined || defines(scope.Parent(), name)
}
