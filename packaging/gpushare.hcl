# Copy this file to Nomad's config folder, usually /etc/nomad.d, and restart Nomad.
# Nomad 1.10 and later load only the plugins that its config names.

# The task driver. Every key has a default; these are the ones most often changed.
plugin "nomad-driver-gpushare" {
  config {
    # runs_per_card   = 4        # a task's default share is 1/4 of a card
    # reserved_memory = "256MiB" # kept back on each card, for a display
    # host_paths      = []       # more host folders for every task, such as "/opt/envs"
  }
}

# Lets Nomad's scheduler count GPU memory, for jobs that ask for device "gpushare/gib".
plugin "nomad-device-gpushare" {}
