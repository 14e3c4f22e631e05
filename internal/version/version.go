// Package version holds the one version string of the binary and its packages.
package version

// Number is also read by the makefile, so keep it a plain literal.
const Number = "0.1.0"
