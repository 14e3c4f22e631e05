# A llama.cpp server that holds its share only while it is in use. Both paths must be
# under the node's host_paths. Find its address with `nomad service info sleep-llama`.

# The job's and the service's name. Run the file once for each model, under another name.
variable "name" {
  default = "sleep-llama"
}

# What clients call the model.
variable "alias" {
  default = "llama"
}

variable "server" {
  default = "/opt/envs/llama/bin/llama-server"
}

variable "model" {
  default = "/data/models/model.gguf"
}

# It must hold the model's file, the cache for --ctx-size tokens, and about 1 GiB.
variable "share" {
  default = "8GiB"
}

variable "after" {
  default = "10m"
}

job "sleep-llama" {
  id   = var.name
  name = var.name

  group "sleep-llama" {
    # A new version starts beside the old one, and takes over once it is healthy.
    update {
      canary            = 1
      auto_promote      = true
      auto_revert       = true
      healthy_deadline  = "10m"
      progress_deadline = "15m"
    }

    network {
      port "http" {} # dynamic, so that two versions fit on one node
    }

    task "llama" {
      driver = "gpushare"

      # After it has left the catalogue, it answers for this long. Keep it above the longest answer.
      shutdown_delay = "30s"

      # In the task, not the group, so that it is listed only once its port is open.
      service {
        name     = var.name
        provider = "nomad"
        port     = "http"

        # For model-router.nomad.hcl.
        tags        = ["model=${var.alias}"]
        canary_tags = ["model=${var.alias}", "canary"]

        check {
          type     = "http"
          path     = "/health"
          interval = "5s"
          timeout  = "2s"
        }
      }

      config {
        command = var.server
        args = [
          "--model", var.model,
          "--alias", var.alias,
          "--host", "127.0.0.1",
          "--port", "$GPUSHARE_PORT", # no braces: the driver fills it in
          "--metrics",

          # Left to itself, it sizes these from the card's free memory, which differs at each wake.
          "--n-gpu-layers", "999",
          "--ctx-size", "8192",
        ]

        gpu {
          memory = var.share
        }

        sleep {
          port         = "http"
          after        = var.after
          ready_path   = "/health" # it listens at once, and answers 503 while it loads
          ignore_paths = ["/health", "/metrics", "/v1/models"]
        }
      }

      resources {
        cpu    = 1000
        memory = 4096
      }
    }
  }
}
