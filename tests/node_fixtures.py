"""The transports of several nodes, in one process on loopback."""

import operator
from concurrent.futures import ThreadPoolExecutor

import torch

from runtime.distributed_transport import DistributedTransport, start_store


def make_node_transports(engine_nodes, template=None, node_count=None, **options):
    """Return the stores, which serve while they are referenced, and each node's transport."""
    node_count = node_count or max(engine_nodes) + 1
    servers, addresses = zip(*(start_store("127.0.0.1") for _ in range(node_count)), strict=True)
    template = template or {"w": torch.empty(1)}
    options = {"dtype": torch.float32} | options
    return servers, [
        DistributedTransport(addresses, node_rank, engine_nodes, template, **options)
        for node_rank in range(node_count)
    ]


def publish_to_nodes(transports, weights, version):
    """Call `write_weights` on the first transport, while each of the others receives."""
    with ThreadPoolExecutor(len(transports)) as executor:
        futures = [executor.submit(transport.receive_weights) for transport in transports[1:]]
        transports[0].write_weights(weights, version)
    for future in futures:
        future.result()


class TwoNodeTransport:
    """For the channel's tests: the trainer's calls go to node 0, and all others to node 1."""

    def __init__(self, template, engine_count, **options):
        self.servers, self.nodes = make_node_transports([1] * engine_count, template, **options)

    def __reduce__(self):
        return operator.getitem, (self.nodes, 1)  # a child process is on node 1

    def __getattr__(self, name):
        return getattr(self.nodes[0 if name == "drain_messages" else 1], name)

    def write_weights(self, weights, version):
        publish_to_nodes(self.nodes, weights, version)
