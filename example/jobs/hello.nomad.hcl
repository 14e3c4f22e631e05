# A first job: takes a quarter of a card, and says what it got.
#   nomad job run example/jobs/hello.nomad.hcl
#   nomad alloc logs -job hello

variable "command" {
  description = "A shell command. On the demo's simulated card, give its workload."
  default     = "nvidia-smi"
}

job "hello" {
  type = "batch"

  group "hello" {
    task "hello" {
      driver = "gpushare"

      config {
        command = "/bin/sh"
        args    = ["-c", "echo I have $GPUSHARE_MEMORY_MIB MiB of $GPUSHARE_CARDS; ${var.command}"]

        gpu {
          fraction = 0.25 # or: memory = "5GiB"
        }
      }
    }
  }
}
