package caps

import (
	"testing"

	"github.com/shoenig/test/must"

	"github.com/gpushare/gpushare/internal/model"
	"github.com/gpushare/gpushare/internal/size"
)

func TestAllowanceCoversWhatEachCardHasBeenSeenToNeed(t *testing.T) {
	card := func(capability string, total size.MiB) model.Card {
		return model.Card{Hardware: model.Hardware{ComputeCapability: capability, Total: total}}
	}
	t4, h100 := card("7.5", 15360), card("9.0", 81559)
	for name, c := range map[string]struct {
		cards []model.Card
		want  size.MiB
	}{
		"T4": {[]model.Card{t4}, 512}, "A6000": {[]model.Card{card("8.6", 49140)}, 512},
		"RTX 4090": {[]model.Card{card("8.9", 24564)}, 768}, "RTX 5090": {[]model.Card{card("12.0", 32607)}, 768},
		"A100 40GB": {[]model.Card{card("8.0", 40960)}, 1024}, "H100": {[]model.Card{h100}, 1024},
		"a large card of unknown kind": {[]model.Card{card("", 183359)}, 1024}, "a T4 and an H100": {[]model.Card{t4, h100}, 2048},
	} {
		must.Eq(t, c.want, defaultAllowance(c.cards), must.Sprint(name))
	}
}
