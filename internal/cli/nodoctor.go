//go:build !linux || !cgo

package cli

import "errors"

func doctor(*invocation) error {
	return errors.New("doctor needs the node's libraries, and this is the client alone: on the node, run the gpushare that came with the driver")
}
