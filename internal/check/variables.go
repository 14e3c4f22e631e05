package check

import (
	"maps"
	"os"
	"slices"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/ext/typeexpr"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"
)

// input is a variable's value from outside the job.
type input struct {
	// value is a file's. A flag or the environment has text instead.
	value cty.Value
	text  string
	// from and line say where it is set. from is nil for the environment.
	from *file
	line int
	// used is true once some job has declared the variable.
	used bool
}

// SetVariable takes a -var flag. It overrides the files of variables, which must be read first.
func (c *Checker) SetVariable(name, text string) {
	c.inputs[name] = &input{text: text, from: c.newFile("-var "+name, nil)}
}

// ReadVariables takes a -var-file.
func (c *Checker) ReadVariables(name string, text []byte) {
	f := c.newFile(name, text)
	if body := f.parse(); body != nil {
		attributes, values := f.literals(body)
		for name, a := range attributes {
			c.inputs[name] = &input{value: values[name], from: f, line: a.Range.Start.Line}
		}
	}
}

// scopeOf evaluates a file's variables and locals.
func (f *file) scopeOf(body *hclsyntax.Body) *hcl.EvalContext {
	variables, locals := map[string]cty.Value{}, map[string]*hclsyntax.Attribute{}
	var rules []*hclsyntax.Block
	for _, b := range body.Blocks {
		switch line := b.TypeRange.Start.Line; {
		case b.Type == "variable" && len(b.Labels) == 1:
			variables[b.Labels[0]] = f.variable(b.Labels[0], line, b.Body.Attributes["type"], b.Body.Attributes["default"])
			rules = append(rules, b.Body.Blocks...)
		case b.Type == "variables":
			for name, a := range b.Body.Attributes {
				variables[name] = f.variable(name, a.SrcRange.Start.Line, nil, a)
			}
		case b.Type == "locals":
			maps.Copy(locals, b.Body.Attributes)
		case b.Type != "job":
			f.failf(line, "a `%s` block cannot stand here: a file has a `job`, and `variable \"NAME\"`, `variables` and `locals` blocks", b.Type)
		}
	}
	scope := &hcl.EvalContext{Variables: map[string]cty.Value{"var": cty.ObjectVal(variables)}, Functions: functions()}
	for _, rule := range rules {
		if a := rule.Body.Attributes["condition"]; a != nil && f.eval(a.Expr, scope).RawEquals(cty.False) {
			f.failf(a.SrcRange.Start.Line, "the variable's value is refused: %s", f.block("", nil, rule, scope).text("error_message"))
		}
	}
	f.addLocals(scope, locals)
	return scope
}

// variable has the type of its default, unless it names one.
func (f *file) variable(name string, line int, typed, preset *hclsyntax.Attribute) cty.Value {
	value, t := cty.NilVal, cty.DynamicPseudoType
	if preset != nil {
		value = f.eval(preset.Expr, nil)
		t = value.Type()
	}
	if typed != nil {
		var problems hcl.Diagnostics
		t, problems = typeexpr.Type(typed.Expr)
		f.tell(problems)
	}
	given := f.inputs[name]
	if text, set := os.LookupEnv("NOMAD_VAR_" + name); set && given == nil {
		given = &input{text: text}
	}
	if given != nil {
		value, given.used = given.as(t), true
	}
	if value == cty.NilVal {
		f.failf(line, "var.%s has no value: give it a `default`, or pass -var %[1]s=VALUE", name)
		return cty.DynamicVal
	}
	value, err := convert.Convert(value, t)
	if err != nil {
		f.failf(line, "the value of var.%s is not of the type %s: %v", name, typeexpr.TypeString(t), err)
		return cty.DynamicVal
	}
	return value
}

// as reads the text as HCL only if the variable holds several values.
func (in *input) as(t cty.Type) cty.Value {
	if in.value != cty.NilVal {
		return in.value
	}
	if !t.IsPrimitiveType() && t != cty.DynamicPseudoType {
		if expr, problems := hclsyntax.ParseExpression([]byte(in.text), "", hcl.InitialPos); problems == nil {
			if value, problems := expr.Value(nil); problems == nil {
				return value
			}
		}
	}
	return cty.StringVal(in.text)
}

// addLocals evaluates each after those that it uses.
func (f *file) addLocals(scope *hcl.EvalContext, locals map[string]*hclsyntax.Attribute) {
	values, begun := map[string]cty.Value{}, map[string]bool{}
	var add func(name string)
	add = func(name string) {
		a := locals[name]
		if _, done := values[name]; done || a == nil {
			return
		}
		if begun[name] {
			f.failf(a.SrcRange.Start.Line, "local.%s depends on itself", name)
			values[name] = cty.DynamicVal
			return
		}
		begun[name] = true
		used := map[string]cty.Value{}
		for _, path := range a.Expr.Variables() {
			if other := localIn(path); locals[other] != nil {
				add(other)
				used[other] = values[other]
			}
		}
		scope.Variables["local"] = cty.ObjectVal(used)
		values[name] = f.eval(a.Expr, scope)
	}
	for _, name := range slices.Sorted(maps.Keys(locals)) {
		add(name)
	}
	scope.Variables["local"] = cty.ObjectVal(values)
}

// localIn returns x for local.x and local["x"].
func localIn(path hcl.Traversal) string {
	if path.RootName() == "local" && len(path) > 1 {
		switch step := path[1].(type) {
		case hcl.TraverseAttr:
			return step.Name
		case hcl.TraverseIndex:
			if step.Key.Type() == cty.String {
				return step.Key.AsString()
			}
		}
	}
	return ""
}
