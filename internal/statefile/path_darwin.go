package statefile

// pathOnly has no counterpart on macOS, where no driver runs.
const pathOnly = 0
