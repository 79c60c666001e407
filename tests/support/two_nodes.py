"""A Ray cluster of two nodes with a CPU each, on loopback. It prints its address, and lasts until its input ends."""

import os
import sys

if __name__ == "__main__":
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for _ in range(2):
        cluster.add_node(num_cpus=1, include_dashboard=False, dashboard_agent_listen_port=0)
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()
