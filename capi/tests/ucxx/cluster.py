"""Has a Dask cluster on ucxx:// move an array's blocks between its two workers."""

import dask.array
import numpy as np
from distributed import Client, LocalCluster


def main() -> None:
    values = np.random.default_rng(1).integers(1000, size=(800, 800))
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        LocalCluster(protocol="ucxx", host="127.0.0.1", **options) as cluster,
        Client(cluster) as client,
    ):
        first, second = workers = list(client.nthreads())
        assert all(address.startswith("ucxx://") for address in workers), workers
        held = client.scatter(values, workers=[first])
        moved = client.submit(np.transpose, held, workers=[second])
        assert np.array_equal(moved.result(), values.T)

        blocks = dask.array.from_array(values, chunks=200)
        assert np.array_equal((blocks + blocks.T).compute(), values + values.T)


if __name__ == "__main__":
    main()
