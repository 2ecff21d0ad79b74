"""Trains a small model with DistributedDataParallel. On SIGTERM it saves a checkpoint, from which it later continues.

Usage: allot run --nodes 2 --checkpoint checkpoint.pt -- python train_ddp.py
"""

import argparse
import signal
import threading
from pathlib import Path

import torch
import torch.distributed as dist

CHECKPOINT = Path("checkpoint.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda _signal, _frame: stopping.set())

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    model = torch.nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    # Each task has a checkpoint of its own. With only rank 0's, the ranks cannot continue from different steps.
    shared = [torch.load(CHECKPOINT) if rank == 0 and CHECKPOINT.exists() else None]
    dist.broadcast_object_list(shared)
    first = 0
    if saved := shared[0]:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"]
    print(f"rank {rank} of {size} starts at step {first}", flush=True)

    for step in range(first + 1, steps + 1):
        inputs = torch.randn(32, 16, generator=torch.Generator().manual_seed(step * size + rank))
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True).sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 100 == 0:
            print(f"step {step}: the loss is {loss.item():.6f}", flush=True)

        # The signal reaches the ranks at different times, so they agree on the step at which to stop.
        stop = torch.tensor(int(stopping.is_set()))
        dist.all_reduce(stop)
        if rank == 0 and (stop or step % 100 == 0):
            partial = CHECKPOINT.with_suffix(".partial")
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, partial)
            partial.replace(CHECKPOINT)
        if stop:
            print(f"rank {rank} stops at step {step}", flush=True)
            raise SystemExit(128 + signal.SIGTERM)

    if rank == 0:
        torch.save(network.state_dict(), "model.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
