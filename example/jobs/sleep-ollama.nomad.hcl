# An Ollama server that holds its share only while it is in use. Find its address with
# `nomad service info sleep-ollama`, then: OLLAMA_HOST=ADDRESS ollama run qwen2.5:7b
# Ask by private address or a name in .internal: on loopback, Ollama answers a public name with 403.

variable "image" {
  default = "ollama/ollama:0.12.5"
}

# Choose models that fit it. docs/frameworks.md says how Ollama is held to it.
variable "share" {
  default = "8GiB"
}

variable "after" {
  default = "10m"
}

job "sleep-ollama" {
  group "sleep-ollama" {
    update {
      healthy_deadline  = "30m" # covers pulling the image
      progress_deadline = "40m"
    }

    network {
      port "http" {}
    }

    service {
      name     = "sleep-ollama"
      provider = "nomad"
      port     = "http"

      check {
        type     = "http"
        path     = "/api/version"
        interval = "5s"
        timeout  = "2s"
      }
    }

    # Keeps the pulled models from one version of the job to the next.
    ephemeral_disk {
      sticky = true
      size   = 20000
    }

    task "ollama" {
      driver = "gpushare"

      env {
        OLLAMA_HOST   = "127.0.0.1:$GPUSHARE_PORT" # no braces: the driver fills it in
        HOME          = "/alloc/data"
        OLLAMA_MODELS = "/alloc/data/models"

        # One model at a time, which stays loaded until the service sleeps.
        OLLAMA_MAX_LOADED_MODELS = "1"
        OLLAMA_KEEP_ALIVE        = "-1"
      }

      config {
        image = var.image
        args  = ["serve"]

        gpu {
          memory = var.share
        }

        sleep {
          port         = "http"
          after        = var.after
          ready_path   = "/api/version"
          ignore_paths = ["/api/version"]
        }
      }

      resources {
        cpu    = 1000
        memory = 4096
      }
    }
  }
}
