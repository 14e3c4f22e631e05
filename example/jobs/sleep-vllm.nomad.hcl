# A vLLM server that holds its share only while it is in use. vllm.nomad.hcl explains
# its sizes and flags. Find its address with `nomad service info sleep-vllm`.

variable "image" {
  default = "vllm/vllm-openai:v0.11.0"
}

variable "model" {
  default = "Qwen/Qwen2.5-1.5B-Instruct"
}

variable "share" {
  default = "8GiB"
}

variable "cache_gib" {
  default = 2
}

variable "after" {
  default = "30m" # longer than for the others, as vLLM is slow to start
}

job "sleep-vllm" {
  group "sleep-vllm" {
    update {
      healthy_deadline  = "30m" # covers pulling the image and the model
      progress_deadline = "40m"
    }

    network {
      port "http" {}
    }

    service {
      name     = "sleep-vllm"
      provider = "nomad"
      port     = "http"

      check {
        type     = "http"
        path     = "/health"
        interval = "5s"
        timeout  = "2s"
      }
    }

    ephemeral_disk {
      sticky = true
      size   = 8000
    }

    task "vllm" {
      driver = "gpushare"

      # A wake finds the model and the compiled kernels here.
      env {
        HF_HOME         = "/alloc/data/huggingface"
        VLLM_CACHE_ROOT = "/alloc/data/vllm"
      }

      config {
        image = var.image
        args = [
          "--model=${var.model}",
          "--host=127.0.0.1",
          "--port=$GPUSHARE_PORT", # no braces: the driver fills it in
          "--max-model-len=8192",
          "--kv-cache-memory-bytes=${floor(var.cache_gib * 1024 * 1024 * 1024)}",
          "--gpu-memory-utilization=$GPUSHARE_FRAMEWORK_FRACTION",
          "--max-num-seqs=64",
          "--max-num-batched-tokens=2048",
        ]

        gpu {
          memory = var.share
        }

        sleep {
          port         = "http"
          after        = var.after
          ready_path   = "/health"
          ignore_paths = ["/health", "/metrics"]
          wake_timeout = "20m" # the first start also downloads the model
        }
      }

      resources {
        cpu    = 2000
        memory = 6144
      }
    }
  }
}
