"""Training and prediction on Dask, which is imported only once it is used."""

from flashmlp.cluster.dask_cluster import connect_cluster
from flashmlp.cluster.prediction import map_partitions

__all__ = ["connect_cluster", "map_partitions"]
