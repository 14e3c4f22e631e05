# Two vLLM servers, with health checks and rolling updates. The nodes need the
# device plugin. Find the servers with `nomad service info vllm`.

variable "image" {
  default = "vllm/vllm-openai:v0.11.0"
}

variable "model" {
  default = "Qwen/Qwen2.5-1.5B-Instruct"
}

# The share must hold the model's weights (3 GiB here), the cache, and about
# 3 GiB for activations, CUDA graphs and the context.
variable "share_gib" {
  default = 8
}

variable "cache_gib" {
  default = 2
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

          # On a node without the limiter, vLLM would size its cache from how the
          # whole card's free memory changes as it starts, which any busy neighbour spoils.
          "--kv-cache-memory-bytes=${floor(var.cache_gib * 1024 * 1024 * 1024)}",

          # It still refuses to start unless this part of what it sees is free.
          "--gpu-memory-utilization=$GPUSHARE_FRAMEWORK_FRACTION", # no braces: the driver fills it in

          # These grow with the card by default, and the activations with them.
          "--max-num-seqs=64",
          "--max-num-batched-tokens=2048",
        ]
      }

      resources {
        cpu    = 2000
        memory = 6144

        # A device, not a `gpu` block, so that the scheduler finds a card with room.
        device "gpushare/gib" {
          count = var.share_gib
        }
      }
    }
  }
}
