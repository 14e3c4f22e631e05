# One process on each of two cards. Both shares are granted together.

variable "python" {
  description = "A Python with PyTorch, under /usr or the agent's host_paths."
  default     = "python3"
}

job "two-cards" {
  type = "batch"

  group "two-cards" {
    task "two-cards" {
      driver = "gpushare"

      config {
        command = var.python
        args    = ["-m", "torch.distributed.run", "--nproc-per-node=2", "local/sum.py"]
        network = "none" # a loopback of its own, so two such runs never want the same port

        gpu {
          count    = 2
          fraction = 0.5 # of each card
        }
      }

      resources {
        cpu    = 2000
        memory = 4096
      }

      template {
        destination = "local/sum.py"
        data        = <<-EOT
          import os
          import torch
          import torch.distributed as dist

          rank, cuda = int(os.environ["LOCAL_RANK"]), torch.cuda.is_available()
          if cuda:
              torch.cuda.set_device(rank)  # the granted cards are always 0 and 1
          dist.init_process_group("nccl" if cuda else "gloo")
          total = torch.tensor([rank + 1], device="cuda" if cuda else "cpu")
          dist.all_reduce(total)
          if rank == 0:
              print(f"sum {total.item()} over cards {os.environ['CUDA_VISIBLE_DEVICES']}")
          dist.destroy_process_group()
        EOT
      }
    }
  }
}
