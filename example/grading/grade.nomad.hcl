# Runs small untrusted scripts, each on a share of a card, with no set-up on the node.
# To take notebooks, score them and get a table, use notebooks.nomad.hcl.
#
#   nomad job run grade.nomad.hcl
#   nomad job dispatch -meta team=otters grade submission.py
#   ./stop-all.sh grade

variable "competition" {
  description = "The job's ID. Run the file once for each competition."
  default     = "grade"
}

variable "interpreter" {
  description = "Runs a submission. One outside the system's folders must be in the agent's host_paths."
  default     = "python3"
}

variable "pool" {
  default = "default"
}

job "grade" {
  id   = var.competition
  name = var.competition
  type = "batch"

  # A payload holds 16 KiB at most.
  parameterized {
    payload       = "required"
    meta_required = ["team"]
  }

  group "submission" {
    # A failure is the submission's result. One that a neighbour caused is rerun by the driver.
    restart {
      attempts = 0
      mode     = "fail"
    }

    reschedule {
      attempts  = 0
      unlimited = false
    }

    task "run" {
      driver = "gpushare"

      dispatch_payload {
        file = "submission"
      }

      config {
        command    = var.interpreter
        args       = ["/local/submission"]
        work_dir   = "/local"
        network    = "none"
        time_limit = "10m"
        disk       = "1GiB"

        # The pool's default share, so `gpushare set runs-per-card` applies to those that wait.
        gpu {
          pool  = var.pool
          owner = "${NOMAD_META_team}"
        }
      }

      resources {
        cpu    = 500
        memory = 2048
      }

      logs {
        max_files     = 2
        max_file_size = 5
      }

      # A submission gets no say in how long its stop takes.
      kill_signal = "SIGKILL"
    }
  }
}
