"""Dask's workers exchange the blocks of an array over UCXX."""

import dask.array
import numpy as np
from distributed import Client, LocalCluster

if __name__ == "__main__":
    matrix = np.arange(1_000_000).reshape(1000, 1000)
    cluster = LocalCluster(protocol="ucx", host="127.0.0.1", n_workers=2, threads_per_worker=1, dashboard_address=None)
    with cluster, Client(cluster):
        assert cluster.scheduler_address.startswith("ucx://")
        blocks = dask.array.from_array(matrix, chunks=250).persist()
        assert np.array_equal((blocks + blocks.T).compute(), matrix + matrix.T)
