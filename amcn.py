"""AMCN: predict a value for each node of a graph that has many kinds of edge.

From "Attentional Multi-graph Convolutional Network for Regional Economy Prediction with Open
Migration Data" (KDD 2020). Migration between counties is a multi-graph, with a kind of edge for
each year, direction and group of people. Each kind has its own aggregator, attention fuses their
results, and important neighbors that are missing from the data are added as one more kind.

This is a reconstruction. Only the abstract could be checked, which names those parts and gives no
formula, so every formula and setting here is this project's, and so is the use of labels as inputs.

This file needs torch alone, and can be copied out; see docs/amcn.md.

    python amcn.py                      a demo on synthetic counties
    python amcn.py --download data/     the IRS's flows and the BEA's incomes
"""

# N nodes, E edges, R kinds of edge and D hidden units.

import copy
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Edges(NamedTuple):
    """Each (E,). `node` receives a message from `neighbour`, with a positive `weight`."""

    node: Tensor
    neighbour: Tensor
    weight: Tensor


# ---- Edge lists ----


def merge_edges(kinds: Iterable[Edges], N: int) -> Edges:
    """Return one edge for each pair, sorted by node and then neighbor, with the summed weight."""
    node, neighbor, weight = (torch.cat(column) for column in zip(*kinds, strict=True))
    pairs, pair_indices = (node * N + neighbor).unique(return_inverse=True)
    return Edges(pairs // N, pairs % N, sum_by_index(pair_indices, weight, len(pairs)))


def sum_by_index(index: Tensor, values: Tensor, size: int) -> Tensor:
    return torch.zeros(size).index_add(0, index, values.float())


def normalize_weights(edges: Edges, N: int) -> Edges:
    """Scale each node's weights to a sum of 1."""
    sums = sum_by_index(edges.node, edges.weight, N)
    return edges._replace(weight=edges.weight / sums[edges.node])


def select_top_neighbors(edges: Edges, N: int, count: int) -> tuple[Tensor, Tensor]:
    """Return the neighbors and weights, each (N, count), of the heaviest edges, padded with 0."""
    # Positive floats order as their bits do, so one integer sort orders by node and by weight.
    order = (edges.node * 2**31 - edges.weight.float().view(torch.int32)).argsort(stable=True)
    degrees = edges.node.bincount(minlength=N)[:, None]
    ranks = torch.arange(count)
    is_edge = ranks < degrees  # (N, count)
    selected = order[(degrees.cumsum(0) - degrees + ranks)[is_edge]]
    neighbors, weights = torch.zeros(N, count, dtype=torch.long), torch.zeros(N, count)
    neighbors[is_edge], weights[is_edge] = edges.neighbour[selected], edges.weight[selected].float()
    return neighbors, weights


def discover(kinds: Iterable[Edges], N: int, count: int = 10, fan_out: int = 32) -> Edges:
    """Important neighbor discovery: for each node, the `count` nodes that it has no edge to and
    that a two-step random walk along the edges is likeliest to reach. No label is used.

    Walks follow a node's `fan_out` heaviest edges, which keeps the cost linear in N despite hubs.
    """
    if min(count, fan_out) < 1:
        raise ValueError(f"count and fan_out must be at least 1, not {count} and {fan_out}")
    known = merge_edges(kinds, N)
    known_pairs = F.pad(known.node * N + known.neighbour, (0, 1), value=N * N)  # sorted
    neighbors, probabilities = select_top_neighbors(normalize_weights(known, N), N, fan_out)
    blocks = []
    for nodes in torch.arange(N).split(256):  # B nodes, whose walks fit in the processor's cache
        ends, order = neighbors[neighbors[nodes]].flatten(1).sort()  # (B, fan_out²)
        walks = probabilities[nodes, :, None] * probabilities[neighbors[nodes]]
        # Walks with the same end are summed into the first of them.
        first_indices = torch.searchsorted(ends, ends)
        scores = torch.zeros(ends.shape).scatter_add(
            1, first_indices, walks.flatten(1).gather(1, order)
        )
        pairs = nodes[:, None] * N + ends
        is_known = known_pairs[torch.searchsorted(known_pairs, pairs)] == pairs
        scores[is_known | (ends == nodes[:, None])] = 0
        best = scores.topk(min(count, fan_out**2))
        rows, columns = best.values.nonzero().T
        best_ends = ends.gather(1, best.indices)
        blocks.append(Edges(nodes[rows], best_ends[rows, columns], best.values[rows, columns]))
    return merge_edges(blocks, N)


# ---- The layer ----


class SparseProduct(torch.autograd.Function):
    """matrix @ h. Torch's own backward pass would transpose the matrix again at every step."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, matrix: Tensor, transposed: Tensor) -> Tensor:
        ctx.transposed = transposed
        return matrix @ h

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return ctx.transposed @ grad.contiguous(), None, None


def make_aggregator(edges: Edges, N: int) -> Callable[[Tensor], Tensor]:
    """Return a function (N, D) -> (N, D): each node's weighted sum of its neighbors' rows."""
    indices = torch.stack([edges.node, edges.neighbour])
    matrix = torch.sparse_coo_tensor(indices, edges.weight.float(), (N, N), check_invariants=True)
    with warnings.catch_warnings(action="ignore"):  # that the CSR format is in beta
        matrix, transposed = matrix.to_sparse_csr(), matrix.t().to_sparse_csr()
    return lambda h: SparseProduct.apply(h, matrix, transposed)


class MultiGraph:
    """For each kind of edge, the weighted mean over neighbors and each node's total weight."""

    def __init__(self, kinds: dict[str, Edges], N: int) -> None:
        for name, edges in kinds.items():
            ends = torch.cat([edges.node, edges.neighbour])
            is_positive = (edges.weight > 0) & edges.weight.isfinite()
            if ((ends < 0) | (ends >= N)).any() or not is_positive.all():
                raise ValueError(f"{name}: nodes must be from 0 to {N - 1}, and weights positive")
        self.names = list(kinds)
        self.aggregators = [make_aggregator(normalize_weights(e, N), N) for e in kinds.values()]
        volume = torch.stack([sum_by_index(e.node, e.weight, N) for e in kinds.values()])  # (R, N)
        self.has_neighbors = volume > 0
        # A mean discards how many moved. Dividing by the kind's mean removes the weights' unit.
        self.volume = (volume / volume.mean(1, keepdim=True).clamp(min=1e-30)).log1p()


class AmcnLayer(nn.Module):
    """(N, D) -> (N, D): a message for each kind of edge, fused by attention."""

    def __init__(self, graph: MultiGraph, D: int, attend: bool = True) -> None:
        super().__init__()
        R = len(graph.names)
        self.graph, self.attend = graph, attend
        self.weights = nn.Parameter(torch.randn(R, D, D) / D**0.5)  # an aggregator for each kind
        self.volume_weights, self.biases = (nn.Parameter(torch.zeros(R, 1, D)) for _ in range(2))
        self.kind = nn.Parameter(torch.zeros(R, 1, D // 4))
        self.query, self.key = nn.Linear(D, D // 4), nn.Linear(D, D // 4, bias=False)
        self.score, self.own = nn.Linear(D // 4, 1, bias=False), nn.Linear(D, D)

    def forward(self, h: Tensor) -> Tensor:
        # One kind at a time: (R, N, D) temporaries outgrow the cache, and cost more than R times.
        graph, query, messages = self.graph, self.query(h), []
        scores = list(torch.zeros(graph.volume.shape))
        for r, aggregate in enumerate(graph.aggregators):
            offset = self.biases[r].addcmul(graph.volume[r, :, None], self.volume_weights[r])
            messages.append(offset.addmm_(aggregate(h), self.weights[r]).relu_())  # (N, D)
            if self.attend:
                scores[r] = self.score((query + self.key(messages[r]) + self.kind[r]).tanh())[:, 0]
        # Not -inf, which for a node with no neighbor of any kind would give NaN.
        logits = torch.stack(scores).masked_fill(~graph.has_neighbors, -1e9)  # (R, N)
        attention = logits.softmax(0) * graph.has_neighbors  # over the kinds
        self.attention = attention.detach()
        output = self.own(h)
        for kind_attention, message in zip(attention, messages, strict=True):
            output.addcmul_(kind_attention[:, None], message)
        return output


# ---- Baselines ----


def add_self_loops(edges: Edges, N: int) -> Edges:
    return merge_edges([edges, Edges(torch.arange(N), torch.arange(N), torch.ones(N))], N)


class GcnLayer(nn.Module):
    """Kipf and Welling's convolution on weighted edges. Like AmcnLayer, it adds a node's state."""

    def __init__(self, edges: Edges, N: int, D: int) -> None:
        super().__init__()
        node, neighbor, weight = add_self_loops(edges, N)
        degree = sum_by_index(node, weight, N)
        weight = weight * (degree[node] * degree[neighbor]).rsqrt()
        self.aggregate = make_aggregator(Edges(node, neighbor, weight), N)
        self.linear, self.own = nn.Linear(D, D), nn.Linear(D, D)

    def forward(self, h: Tensor) -> Tensor:
        return self.own(h) + self.linear(self.aggregate(h))


class GatLayer(nn.Module):
    """One head of attention over a node's neighbors, with the log of the edge weight as a bias."""

    def __init__(self, edges: Edges, N: int, D: int) -> None:
        super().__init__()
        self.edges = add_self_loops(edges, N)
        self.offsets = torch.searchsorted(self.edges.node, torch.arange(N))
        self.linear, self.own, self.score = nn.Linear(D, D), nn.Linear(D, D), nn.Linear(D, 2)

    def forward(self, h: Tensor) -> Tensor:
        (node, neighbor, edge_weight), z = self.edges, self.linear(h)
        node_scores, neighbor_scores = self.score(z).T
        scores = node_scores.index_select(0, node) + neighbor_scores.index_select(0, neighbor)
        weights = edge_weight * F.leaky_relu(scores, 0.2).clamp(-30, 30).exp()  # (E,)
        sums = F.embedding_bag(neighbor, z, self.offsets, mode="sum", per_sample_weights=weights)
        return self.own(h) + sums / sum_by_index(node, weights, len(h))[:, None]


# ---- Labels as inputs ----


def compute_label_features(graph: MultiGraph, y: Tensor, visible: Tensor) -> Tensor:
    """Return (N, 2 + 2R) features, which read `y` only at the indices `visible`.

    They are a node's label and whether it is visible, and then, for each kind of edge, the
    weighted mean of its neighbors' visible labels and the share of the weight that they hold.
    """
    own = torch.zeros(len(y), 2)
    own[visible, 0], own[visible, 1] = y[visible], 1
    columns = [own]
    for aggregate in graph.aggregators:
        label_sum, visible_share = aggregate(own).split(1, dim=1)
        columns += [label_sum / visible_share.clamp(min=1e-12), visible_share]
    return torch.cat(columns, 1)


def assign_folds(groups: Tensor, fold_count: int) -> Tensor:
    """Return a random fold for each element, equal within a group. Fold 0 is never empty."""
    names, group_indices = groups.unique(return_inverse=True)
    return torch.randperm(len(names))[group_indices] % fold_count


def compute_out_of_fold(
    function: Callable[[Tensor], Tensor], train: Tensor, groups: Tensor, fold_count: int = 20
) -> Tensor:
    """Return `function(train)`, a row for each node, but with each training node's row from a call
    that leaves out its fold. No row then depends on a label of its own group."""
    rows, folds = function(train), assign_folds(groups[train], fold_count)
    for fold in folds.unique():
        hidden = train[folds == fold]
        rows[hidden] = function(train[folds != fold])[hidden]
    return rows


# ---- Training ----


@dataclass(frozen=True)
class Settings:
    width: int = 32
    layers: int = 2
    dropout: float = 0.1
    lr: float = 1e-2
    weight_decay: float = 1e-4
    epochs: int = 500  # at most
    early_stopping_epochs: int = 50  # with no lower validation error

    def __post_init__(self) -> None:
        if not (self.width >= 4 and self.layers >= 0 and self.epochs >= 1):
            raise ValueError(f"expected width >= 4, layers >= 0 and epochs >= 1, got {self}")
        if not (self.lr > 0 and 0 <= self.dropout < 1):
            raise ValueError(f"expected lr > 0 and 0 <= dropout < 1, got {self}")


def network(features: int, layer: Callable[[int], nn.Module], settings: Settings) -> nn.Sequential:
    """(N, features) -> (N, 1). `layer(D)` makes one layer of AMCN or of a baseline."""
    D = settings.width
    layers = [nn.Linear(features, D), *(layer(D) for _ in range(settings.layers))]
    blocks = (nn.Sequential(each, nn.ReLU(), nn.Dropout(settings.dropout)) for each in layers)
    return nn.Sequential(*blocks, nn.Linear(D, 1))


def create_optimizer(model: nn.Module, settings: Settings) -> torch.optim.Adam:
    """Attention is exempt from weight decay, which would zero its scores and make it uniform."""
    groups = []
    for name, parameter in model.named_parameters():
        is_attention = not {"score", "kind"}.isdisjoint(name.split("."))
        weight_decay = 0 if is_attention else settings.weight_decay
        groups.append({"params": [parameter], "weight_decay": weight_decay})
    return torch.optim.Adam(groups, settings.lr, fused=True)


def fit(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    train: Tensor,
    validation: Tensor,
    settings: Settings,
    label_graph: MultiGraph | None = None,
    groups: Tensor | None = None,
) -> Tensor:
    """Return predictions for all N nodes, by the weights with the least validation error.

    All nodes pass messages, but `y` is read only at the indices `train` and `validation`.
    With `label_graph`, `compute_label_features` of the training labels is appended to `x`. Each
    epoch then hides a third of them, and takes its loss on those alone. Nodes with one value in
    `groups` (N,) are hidden together, as they are if whole groups are held out.
    """
    nodes = torch.arange(len(y))
    train, validation = nodes[train], nodes[validation]
    groups = nodes if groups is None else groups
    if overlap_count := int(torch.isin(validation, train).sum()):
        raise ValueError(f"{overlap_count} nodes are in both train and validation")
    if len(train) < 2 or not len(validation):
        raise ValueError("train needs at least 2 nodes, and validation at least 1")
    if not all(values.isfinite().all() for values in (x, y[train], y[validation])):
        raise ValueError("x must be finite, and so must y at the train and validation nodes")
    mean, std = y[train].mean(), y[train].std().clamp(min=1e-12)
    y = (y - mean) / std

    def predict_nodes(visible: Tensor) -> Tensor:
        label_features = [compute_label_features(label_graph, y, visible)] if label_graph else []
        return model(torch.cat([x, *label_features], 1))[:, 0]

    optimizer = create_optimizer(model, settings)
    min_error, best_epoch, best_weights = torch.inf, 0, copy.deepcopy(model.state_dict())
    for epoch in range(1, settings.epochs + 1):
        is_hidden = torch.ones(len(train), dtype=torch.bool)
        if label_graph:
            is_hidden = assign_folds(groups[train], 3) == 0
        hidden = train[is_hidden]
        model.train().zero_grad()
        F.mse_loss(predict_nodes(train[~is_hidden])[hidden], y[hidden]).backward()
        optimizer.step()
        if epoch % 5 == 0 or epoch == settings.epochs:
            model.eval()
            with torch.no_grad():
                error = F.mse_loss(predict_nodes(train)[validation], y[validation]).item()
            if error < min_error:
                min_error, best_epoch = error, epoch
                best_weights = copy.deepcopy(model.state_dict())
            elif epoch - best_epoch >= settings.early_stopping_epochs:
                break
    if not best_epoch:
        raise ValueError(f"the validation error was never finite; lower lr from {settings.lr}")
    model.eval().load_state_dict(best_weights)
    with torch.no_grad():
        if label_graph:  # the model was never trained to predict a label that it can see
            return compute_out_of_fold(predict_nodes, train, groups) * std + mean
        return predict_nodes(train) * std + mean


def mean_attention(model: nn.Module) -> dict[str, float]:
    """Return each kind's share in the last forward pass, over layers and non-isolated nodes."""
    layers = [layer for layer in model.modules() if isinstance(layer, AmcnLayer)]
    sums = torch.stack([layer.attention.sum(1) for layer in layers]).sum(0)
    means = sums / sums.sum().clamp(min=1e-30)
    return dict(zip(layers[0].graph.names, means.tolist(), strict=True))


if __name__ == "__main__":
    from demos.amcn.main import main  # tach-ignore

    main()
