# A profiled run. A profiler's buffers are outside PyTorch's allocator but count
# towards the share, so the job asks for more and keeps PyTorch out of the extra.
#   nomad alloc fs -job profile alloc/data/trace.json > trace.json

variable "python" {
  description = "A Python with PyTorch, under /usr or the agent's host_paths."
  default     = "python3"
}

job "profile" {
  type = "batch"

  group "profile" {
    task "profile" {
      driver = "gpushare"

      config {
        command = var.python
        args    = ["local/profiled.py"]

        gpu {
          memory = "6GiB" # 4 for tensors, 2 for the profiler and CUDA's context
        }
      }

      resources {
        cpu    = 1000
        memory = 4096
      }

      template {
        destination = "local/profiled.py"
        data        = <<-EOT
          import torch

          device = "cuda" if torch.cuda.is_available() else "cpu"
          if device == "cuda":  # a job's own smaller cap wins over gpushare's
              total = torch.cuda.get_device_properties(0).total_memory
              torch.cuda.set_per_process_memory_fraction((4 << 30) / total)

          x = torch.randn(512, 512, device=device)
          with torch.profiler.profile(profile_memory=True) as profile:
              for _ in range(10):
                  (x @ x).sum().item()
          profile.export_chrome_trace("/alloc/data/trace.json")
          print(profile.key_averages().table(row_limit=5))
        EOT
      }
    }
  }
}
