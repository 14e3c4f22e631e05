# A llama.cpp server that holds its share only while it is in use. Both paths must be
# under the node's host_paths. Find its address with `nomad service info sleep-llama`.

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
  group "sleep-llama" {
    update {
      healthy_deadline  = "10m"
      progress_deadline = "15m"
    }

    network {
      port "http" {}
    }

    service {
      name     = "sleep-llama"
      provider = "nomad"
      port     = "http"

      check {
        type     = "http"
        path     = "/health"
        interval = "5s"
        timeout  = "2s"
      }
    }

    task "llama" {
      driver = "gpushare"

      config {
        command = var.server
        args = [
          "--model", var.model,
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
          ignore_paths = ["/health", "/metrics"]
        }
      }

      resources {
        cpu    = 1000
        memory = 4096
      }
    }
  }
}
