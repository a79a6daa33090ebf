"""Collectives, a ring and a window through mpi4py."""

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, ranks = world.rank, world.size
for count in [1, 1000, 300_000]:
    base = np.arange(count)
    mine, result = base + rank, np.zeros_like(base)
    world.Allreduce(mine, result)
    assert np.array_equal(result, base * ranks + sum(range(ranks)))

    result[:] = mine
    world.Bcast(result, root=ranks - 1)
    assert np.array_equal(result, base + ranks - 1)

    rows = np.zeros((ranks, count), dtype=base.dtype)
    world.Alltoall(np.array([mine * (to + 1) for to in range(ranks)]), rows)
    assert np.array_equal(rows, [(base + source) * (rank + 1) for source in range(ranks)])

    after, before = (rank + 1) % ranks, (rank - 1) % ranks
    world.Sendrecv(mine, after, recvbuf=result, source=before)
    assert np.array_equal(result, base + before)

    result[:] = 0
    window = MPI.Win.Create(result, comm=world)
    window.Fence()
    window.Put(mine, after)
    window.Fence()
    assert np.array_equal(result, base + before)
    window.Free()
