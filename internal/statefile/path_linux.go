package statefile

import "golang.org/x/sys/unix"

// pathOnly opens a folder without the right to read it.
const pathOnly = unix.O_PATH
