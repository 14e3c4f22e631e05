# Two vLLM servers, with health checks and rolling updates. The nodes need the
# device plugin and a CDI spec. Find the servers with `nomad service info vllm`.

variable "image" {
  default = "vllm/vllm-openai:v0.11.0"
}

variable "model" {
  default = "Qwen/Qwen2.5-1.5B-Instruct"
}

job "vllm" {
  group "vllm" {
    count = 2

    # One server is replaced at a time, each once the one before is healthy.
    update {
      max_parallel      = 1
      min_healthy_time  = "10s"
      healthy_deadline  = "30m" # covers pulling the image and the model
      progress_deadline = "40m"
      auto_revert       = true
    }

    network {
      port "http" {}
    }

    service {
      name     = "vllm"
      provider = "nomad"
      port     = "http"

      check {
        type     = "http"
        path     = "/health"
        interval = "5s"
        timeout  = "2s"
      }
    }

    # Keeps the downloaded model from one version of the job to the next.
    ephemeral_disk {
      sticky = true
      size   = 8000
    }

    task "vllm" {
      driver       = "gpushare"
      kill_timeout = "30s"

      env {
        HF_HOME = "/alloc/data/huggingface"
      }

      config {
        image = var.image
        args = [
          "--model=${var.model}",
          "--host=${NOMAD_IP_http}",
          "--port=${NOMAD_PORT_http}",
          "--max-model-len=8192",
          "--gpu-memory-utilization=$GPUSHARE_FRAMEWORK_FRACTION", # no braces: the driver fills it in
        ]
      }

      resources {
        cpu    = 2000
        memory = 6144

        # A device, not a `gpu` block, so that the scheduler finds a card with room.
        device "gpushare/gib" {
          count = 8
        }
      }
    }
  }
}
