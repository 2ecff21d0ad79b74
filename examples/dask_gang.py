"""Runs a Dask scheduler in a gang's leader and a worker in each member, and computes on them.

Usage: allot run --nodes 2 --leader-only -- python dask_gang.py
"""

import asyncio
import os
import pickle
import subprocess
import sys

from distributed import Client, Scheduler, Security, Worker

# Dask otherwise listens on whatever the host's name resolves to.
ADDRESS = os.environ["ALLOT_PEERS"].split(",")[int(os.environ["ALLOT_RANK"])]


async def compute(client: Client) -> None:
    squares = await client.gather(client.map(lambda number: number * number, range(100)))
    nodes = await client.run(lambda: os.environ["ALLOT_NODE"])
    print(f"the sum is {sum(squares)}, from {' and '.join(sorted(nodes.values()))}")


async def lead() -> None:
    # Without TLS, anyone who can reach the node could run code as this job.
    security = Security.temporary()
    async with Scheduler(host=ADDRESS, port=0, security=security, protocol="tls", dashboard_address=None) as scheduler:
        command = ["allot", "exec", os.environ["ALLOT_JOB_ID"], "--all", "--", "python", sys.argv[0], "worker"]
        secrets = pickle.dumps((scheduler.address, security))
        workers = asyncio.create_task(asyncio.to_thread(subprocess.run, command, input=secrets, check=True))
        async with Client(scheduler.address, security=security, asynchronous=True) as client:
            joined = asyncio.ensure_future(client.wait_for_workers(int(os.environ["ALLOT_GANG_SIZE"])))
            # If the workers fail to start, this raises their error.
            await next(asyncio.as_completed([joined, workers]))
            await compute(client)
            await client.retire_workers(list(scheduler.workers), close_workers=True)
        await workers


async def work() -> None:
    address, security = pickle.load(sys.stdin.buffer)
    threads, memory = int(os.environ["ALLOT_CPUS"]), int(os.environ["ALLOT_MEMORY"])
    async with Worker(address, host=ADDRESS, security=security, nthreads=threads, memory_limit=memory) as worker:
        await worker.finished()


if __name__ == "__main__":
    asyncio.run(work() if sys.argv[1:] == ["worker"] else lead())
