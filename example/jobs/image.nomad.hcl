# PyTorch from its image, with no Docker daemon.

variable "image" {
  default = "pytorch/pytorch:2.6.0-cuda12.4-cudnn9-runtime"
}

job "image" {
  type = "batch"

  group "image" {
    task "image" {
      driver = "gpushare"

      config {
        image   = var.image
        command = "python"
        args    = ["-c", "import torch; print(torch.cuda.get_device_name(), torch.ones(3).cuda().sum())"]

        gpu {
          memory = "2GiB" # booked only once the image is here
        }
      }

      resources {
        memory = 2048
      }
    }
  }
}
