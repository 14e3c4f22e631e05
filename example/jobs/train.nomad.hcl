# PyTorch training with the node's own Python. If a neighbour's burst makes it
# run out of memory, it is rerun and goes on from its checkpoint.

variable "python" {
  description = "A Python with PyTorch, under /usr or the agent's host_paths."
  default     = "python3"
}

job "train" {
  type = "batch"

  group "train" {
    task "train" {
      driver = "gpushare"

      config {
        command    = var.python
        args       = ["-u", "local/train.py"]
        time_limit = "1h" # waiting for the share does not count

        gpu {
          memory = "4GiB" # PyTorch is held to this, with no change to the script
        }
      }

      resources {
        cpu    = 1000
        memory = 4096 # host RAM, in MiB
      }

      template {
        destination = "local/train.py"
        data        = <<-EOT
          import os
          import torch

          device = "cuda" if torch.cuda.is_available() else "cpu"
          checkpoint = "/local/checkpoint.pt"  # /local outlasts a rerun
          model, done = torch.nn.Linear(64, 1).to(device), 0
          if os.path.exists(checkpoint):
              weights, done = torch.load(checkpoint)
              model.load_state_dict(weights)

          for epoch in range(done + 1, 6):
              for _ in range(20):
                  x = torch.randn(256, 64, device=device)
                  loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
                  model.zero_grad()
                  loss.backward()
                  for p in model.parameters():
                      p.data -= 0.05 * p.grad
              torch.save((model.state_dict(), epoch), checkpoint + ".new")
              os.replace(checkpoint + ".new", checkpoint)
              print(f"epoch {epoch} on {device}: loss {loss.item():.3f}")
        EOT
      }
    }
  }
}
