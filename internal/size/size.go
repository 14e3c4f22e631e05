// Package size counts memory in whole MiB and reads sizes as people type them.
package size

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
)

// MiB is an amount of memory in units of 2^20 bytes.
type MiB int64

// GiB is 1,024 MiB.
const GiB MiB = 1024

// limit is far above any card or disk, and keeps sums from overflowing.
const limit = 1024 * 1024 * GiB

// FromBytes rounds down.
func FromBytes(n uint64) MiB { return MiB(n >> 20) }

// Bytes returns m in bytes.
func (m MiB) Bytes() int64 { return int64(m) << 20 }

// RoundUp gives the least multiple of step that is at least m, which must not be negative.
func (m MiB) RoundUp(step MiB) MiB { return (m + step - 1) / step * step }

// String gives the figure in full, such as "24,564 MiB". Parse reads it back.
func (m MiB) String() string {
	digits := strconv.FormatInt(int64(m), 10)
	for i := len(digits) - 3; i > 0 && digits[i-1] != '-'; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits + " MiB"
}

var (
	shape     = regexp.MustCompile(`^([+-]?[0-9.,]+) *([a-z]*)$`)
	thousands = regexp.MustCompile(`^[1-9][0-9]{0,2}(,[0-9]{3})+$`)
	unit      = regexp.MustCompile(`^(?:([kmgt])i?b?|b)$`)
	scale     = map[string]float64{"": 1.0 / (1 << 20), "k": 1.0 / (1 << 10), "m": 1, "g": 1 << 10, "t": 1 << 20}
)

// Parse reads "6GiB", "6 GB", "6g", "1.5gb" or "6,144 MiB", rounding up to a
// whole MiB. GB and G mean GiB, as they do in nvidia-smi and Docker.
func Parse(text string) (MiB, error) {
	parts := shape.FindStringSubmatch(strings.ToLower(strings.Join(strings.Fields(text), " ")))
	if parts == nil {
		return 0, fmt.Errorf(`%q is not a size: write a number and a unit, such as "6GiB" or "512MiB"`, text)
	}
	number, suffix := parts[1], parts[2]
	prefix := unit.FindStringSubmatch(suffix)
	switch {
	case number[0] == '-':
		return 0, fmt.Errorf(`%q is negative: write a size such as "6GiB"`, text)
	case suffix == "":
		return 0, fmt.Errorf(`%q has no unit: write "%[2]sMiB" or "%[2]sGiB"`, text, number)
	case prefix == nil:
		return 0, fmt.Errorf(`%q has an unknown unit: use MiB or GiB`, text)
	}
	// "1,500 GB" is as likely a decimal comma, so only smaller units may group digits.
	if thousands.MatchString(number) && scale[prefix[1]] <= 1 {
		number = strings.ReplaceAll(number, ",", "")
	}
	value, err := strconv.ParseFloat(number, 64)
	if err != nil {
		return 0, fmt.Errorf(`%q has an unclear number: write digits with at most one decimal point, such as "1.5GiB"`, text)
	}
	if value *= scale[prefix[1]]; value > float64(limit) {
		return 0, fmt.Errorf("%q is more than 1,024 TiB: check the unit", text)
	}
	return MiB(math.Ceil(value)), nil
}
