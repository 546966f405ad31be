"""The loss and the scores of a run, by epoch."""

from typing import Any

from fnets._views import curves_by_score, is_share
from fnets.plots._figures import grid_for, matplotlib_module, new_figure, show_percentages
from fnets.plots._names import Names
from fnets.runtime import describe

_COLOURS = {"training": "C0", "validation": "C1"}


def learning_curves(run: Any) -> Any:
    """A Matplotlib figure of a run's loss and scores by epoch, in training and in validation.

    The loss and each score have a panel. A dashed line marks the epoch that validation chose, if it chose one.

    Args:
        run: a `Model` from `fit` or `load`, a `State` from `Trainer.train`, or anything else with such a `history`.
    """
    if not hasattr(run, "history"):
        raise TypeError(
            f"plots.learning_curves takes a run with a history, but got {describe(run)}. Pass the model that fnets.fit "
            "returns, or the state that Trainer.train returns."
        )
    if not run.history:
        raise ValueError(
            "plots.learning_curves: the history is empty, as no epoch of training has finished. Pass a model from "
            "fnets.fit or a state from Trainer.train. Trainer.step, from_module and pretrained record no epochs."
        )
    curves = curves_by_score(run.history)
    if not curves:
        raise ValueError("plots.learning_curves: the history has no finite value. Train with a lower learning rate.")
    best_epoch = getattr(run, "best_epoch", None)
    down, across = grid_for(len(curves), 3)
    figure = new_figure(max(3.5 * across, 5), 2.7 * down + 0.4)
    names = Names(curves)
    legend: dict[str, Any] = {}
    for number, (score, by_split) in enumerate(curves.items()):
        panel = figure.add_subplot(down, across, number + 1)
        for split, curve in by_split.items():
            panel.plot(list(curve), list(curve.values()), "o-", markersize=3, color=_COLOURS[split], label=split)
        if best_epoch:
            panel.axvline(best_epoch, color="grey", linestyle="--", linewidth=1, label=f"best epoch: {best_epoch}")
        panel.set_title(names[score], fontsize=10, **names.style)
        panel.set(xlabel="epoch", xlim=(0.5, len(run.history) + 0.5))
        panel.xaxis.set_major_locator(matplotlib_module("ticker").MaxNLocator("auto", integer=True, min_n_ticks=1))
        if is_share(score):
            show_percentages(panel.yaxis)
        legend |= {line.get_label(): line for line in panel.lines}
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=3, frameon=False)
    return figure
