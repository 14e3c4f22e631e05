# Training that makes way for urgent work, and loses nothing by it.
#
#   nomad job run -var python=/opt/conda/bin/python resumable.nomad.hcl
#
# Any task with a priority above 20 that does not fit beside it takes its memory.

variable "python" {
  description = "Has PyTorch. One outside the system's folders must be in the agent's host_paths."
  default     = "python3"
}

variable "steps" {
  default = 100000
}

job "resumable" {
  type = "batch"

  task "train" {
    driver       = "gpushare"
    kill_timeout = "30s" # the time to save at a stop

    config {
      command = var.python
      args    = ["/local/train.py", var.steps]

      gpu {
        fraction      = 0.75
        priority      = 20
        preemptible   = true
        yield_timeout = "30s" # enough to finish a step and save
      }
    }

    resources {
      memory = 2048
    }

    template {
      destination = "local/train.py"
      data        = <<-EOF
        import os, signal, sys
        import torch

        # Finish the step before saving: the signal can come in the middle of one.
        told = []
        signal.signal(signal.SIGTERM, lambda *_: told.append(True))  # a yield, or time_limit
        signal.signal(signal.SIGINT, lambda *_: told.append(True))  # nomad job stop

        CHECKPOINT = "/local/checkpoint.pt"
        device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)).to(device)
        optimiser = torch.optim.Adam(model.parameters())
        batches, start = torch.Generator().manual_seed(0), 0

        # All that the next step depends on is saved, so the result is that of an undisturbed run.
        if os.path.exists(CHECKPOINT):
            saved = torch.load(CHECKPOINT)
            model.load_state_dict(saved["model"])
            optimiser.load_state_dict(saved["optimiser"])
            batches.set_state(saved["batches"])
            start = saved["step"]
        print("resuming" if start else "starting", "at step", start, flush=True)

        for step in range(start, int(sys.argv[1])):
            if told:
                state = {"model": model.state_dict(), "optimiser": optimiser.state_dict(), "batches": batches.get_state(), "step": step}
                torch.save(state, CHECKPOINT + ".new")
                os.replace(CHECKPOINT + ".new", CHECKPOINT)  # a kill then never leaves half of one
                print("saved at step", step, flush=True)
                sys.exit()
            x = torch.randn(64, 32, generator=batches).to(device)
            loss = (model(x) - x.sin().sum(1, keepdim=True)).square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        print("result", sum(p.double().sum().item() for p in model.parameters()))
      EOF
    }
  }
}
