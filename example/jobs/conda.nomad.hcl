# A conda environment on a host volume, which agents/lab.hcl declares. Unlike
# with host_paths, Nomad picks a node that has it, and only this job sees it.

locals {
  # Where the environment was made: its scripts have that path in them.
  prefix = "/opt/envs/torch"
}

job "conda" {
  type = "batch"

  group "conda" {
    volume "env" {
      type      = "host"
      source    = "torch-env"
      read_only = true
    }

    task "conda" {
      driver = "gpushare"

      volume_mount {
        volume      = "env"
        destination = local.prefix
      }

      # In place of `conda activate`.
      env {
        CONDA_PREFIX = local.prefix
        PATH         = "${local.prefix}/bin:/usr/bin:/bin"
      }

      config {
        command = "python"
        args    = ["-c", "import torch; print(torch.__file__, torch.cuda.is_available())"]

        gpu {} # the node's default share
      }

      resources {
        memory = 2048
      }
    }
  }
}
