"""AMCN and its baselines, on the same counties, inputs and edges."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

import amcn
from amcn import Settings
from demos.amcn import counties
from demos.amcn.counties import Counties

Method = Literal[
    "mean", "feature-ridge", "flow-ridge", "ridge", "boosting", "mlp", "gcn", "gat",
    "no-attention", "no-discovery", "amcn",
]  # fmt: skip
SKLEARN_METHODS = ("feature-ridge", "flow-ridge", "ridge", "boosting")
BASE_SETTINGS = Settings(dropout=0.2, early_stopping_epochs=100)
# Chosen by benchmarks/amcn_tuning.py. AMCN's ablations use its settings.
SETTINGS = {
    "mlp": replace(BASE_SETTINGS, layers=2, weight_decay=3e-3),
    "gcn": replace(BASE_SETTINGS, layers=1, weight_decay=1e-2),
    "gat": replace(BASE_SETTINGS, layers=1, weight_decay=1e-3),
    "amcn": replace(BASE_SETTINGS, layers=1, weight_decay=1e-2),
}


def split_counties(data: Counties, by_state: bool, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the indices of the training, validation and test counties."""
    labeled = data.target.isfinite().nonzero()[:, 0]
    names = torch.tensor(data.codes)[labeled] // (1000 if by_state else 1)
    groups, group = names.unique(return_inverse=True)
    if len(labeled) < 20 or len(groups) < 5:
        raise ValueError("a split needs a target for 20 counties, and if by state in 5 states")
    if len(data.target[labeled].unique()) == 1:
        raise ValueError("--target has the same value for every county")
    fold = (torch.randperm(len(groups), generator=torch.Generator().manual_seed(seed)) % 5)[group]
    return labeled[fold < 3], labeled[fold == 3], labeled[fold == 4]


class Models:
    """Every method is given the features, the coordinates and the label features of each kind.

    The exceptions are `feature-ridge`, the classic regression on the features alone, and
    `flow-ridge`, which adds only the flow-weighted mean of the neighbors' labels.
    """

    def __init__(self, data: Counties, discovered_count: int, by_state: bool) -> None:
        N, extra_kinds = len(data.codes), counties.build_extra_kinds(data)
        self.features = data.features
        self.x = torch.cat([data.features, counties.standardize_columns(data.coordinates)], 1)
        self.groups = torch.tensor(data.codes) // (1000 if by_state else 1)
        label_kinds = {"flows": amcn.merge_edges(data.kinds.values(), N)} | extra_kinds
        self.label_graph = amcn.MultiGraph(label_kinds, N)
        self.flow_graph = amcn.MultiGraph({"flows": label_kinds["flows"]}, N)
        # GCN and GAT take one graph, in which each of those kinds has the same total weight.
        merged = amcn.merge_edges((amcn.normalize_weights(e, N) for e in label_kinds.values()), N)
        discovered = amcn.discover(data.kinds.values(), N, discovered_count)
        given_graph = amcn.MultiGraph(data.kinds | extra_kinds, N)
        graph = amcn.MultiGraph(data.kinds | extra_kinds | {"discovered": discovered}, N)
        self.layers: dict[str, Callable[[int], nn.Module]] = {
            "mlp": lambda D: nn.Linear(D, D),
            "gcn": functools.partial(amcn.GcnLayer, merged, N),
            "gat": functools.partial(amcn.GatLayer, merged, N),
            "no-attention": functools.partial(amcn.AmcnLayer, graph, attend=False),
            "no-discovery": functools.partial(amcn.AmcnLayer, given_graph),
            "amcn": functools.partial(amcn.AmcnLayer, graph),
        }

    def predict_targets(
        self, method: str, y: Tensor, train: Tensor, validation: Tensor, seed: int
    ) -> Tensor:
        torch.manual_seed(seed)
        if method == "mean":
            return y[train].mean().expand(len(y))
        if method in SKLEARN_METHODS:
            return self.fit_regressor(method, y, train, validation, seed)
        settings = SETTINGS.get(method, SETTINGS["amcn"])
        return self.fit_network(method, y, train, validation, settings)

    def fit_network(
        self, method: str, y: Tensor, train: Tensor, validation: Tensor, settings: Settings
    ) -> Tensor:
        feature_count = self.x.shape[1] + 2 + 2 * len(self.label_graph.names)
        self.network = amcn.network(feature_count, self.layers[method], settings)
        return amcn.fit(
            self.network, self.x, y, train, validation, settings, self.label_graph, self.groups
        )

    def fit_regressor(
        self, method: str, y: Tensor, train: Tensor, validation: Tensor, seed: int
    ) -> Tensor:
        """Return the predictions of the best of six settings on `validation`."""
        from sklearn.ensemble import HistGradientBoostingRegressor as Boosting
        from sklearn.linear_model import Ridge

        x, graph = self.x, self.label_graph
        if method in ("feature-ridge", "flow-ridge"):
            x, graph = self.features, self.flow_graph
        if method != "feature-ridge":
            labels = (y - y[train].mean()) / y[train].std().clamp(min=1e-12)
            compute_features = functools.partial(amcn.compute_label_features, graph, labels)
            x = torch.cat([x, amcn.compute_out_of_fold(compute_features, train, self.groups)], 1)
        candidates = [Ridge(alpha) for alpha in (0.1, 1, 10, 30, 100, 1000)]
        if method == "boosting":
            candidates = [
                Boosting(learning_rate=0.05, max_iter=trees, max_depth=depth, random_state=seed)
                for trees in (100, 300)
                for depth in (2, 3, 6)
            ]
        fitted = (model.fit(x[train].numpy(), y[train].numpy()) for model in candidates)
        predictions = (torch.from_numpy(model.predict(x.numpy())).float() for model in fitted)
        return min(predictions, key=lambda values: (values - y)[validation].square().mean().item())
