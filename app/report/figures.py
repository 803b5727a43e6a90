"""The report's pictures, as data URLs. Users' names never enter them: legends are text in the page."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.image import imsave

from cortexserve.atlas import Atlas, edge_parcels, to_matrices

GREY, INK, BLUE, RED = "#b4bac2", "#3d4550", "#2166ac", "#c2372f"
# tab20's strong colours before its pale ones, less its greys, which stand for everyone else.
COLOURS = [
    to_hex(colormaps["tab20"](number)) for number in (*range(0, 20, 2), *range(1, 20, 2)) if number // 2 != 7
]
COLOURS += [to_hex(colormaps["tab20b"](number)) for number in range(0, 20, 4)]
LARGEST_Z, MOST_PIXELS = 1.2, 200
_EDGE_COLOURS = colormaps["RdBu_r"].with_extremes(bad="#222222")


class Plot(NamedTuple):
    """`legend` gives each group's name, colour and size."""

    image: str
    legend: list[tuple[str, str, int]]


def matrix(vector: np.ndarray, order: np.ndarray, largest: float = LARGEST_Z) -> str:
    """One pixel for each edge, with the parcels in `order`, and missing edges in black."""
    order, file = order[:: -(-len(order) // MOST_PIXELS)], io.BytesIO()
    imsave(file, to_matrices(vector)[np.ix_(order, order)], -largest, largest, _EDGE_COLOURS, "png")
    return _url(file)


def shade(share: float) -> str:
    """The matrices' colour for a value from −1 to 1."""
    return to_hex(_EDGE_COLOURS((share + 1) / 2))


def scatter(
    points: np.ndarray,
    groups: Sequence[str | None],
    names: tuple[str, str],
    colours: dict[str, str] | None = None,
    diagonal: bool = False,
) -> Plot:
    """Points (scans, 2) coloured by group. The groups that get no colour are grey, and lie beneath."""
    sizes = Counter(group for group in groups if group is not None)
    if colours is None:
        largest = sorted(name for name, _ in sizes.most_common(len(COLOURS)))
        colours = dict(zip(largest, COLOURS, strict=False))
    painted = np.array([colours.get(group or "", GREY) for group in groups])
    order = np.random.default_rng(0).permutation(len(points))  # So that no group hides the others.
    order = order[np.argsort(painted[order] != GREY, kind="stable")]
    axes = _axes(*names)
    size = np.clip(12_000 / len(points), 3, 45)
    axes.scatter(points[order, 0], points[order, 1], s=size, c=painted[order], alpha=0.85, linewidths=0)
    if diagonal:
        axes.axline((points.mean(), points.mean()), slope=1, color=GREY, linestyle="--", zorder=0)
    legend = [(name, colour, sizes[name]) for name, colour in colours.items() if sizes[name]]
    others = int((painted == GREY).sum())
    return Plot(_picture(axes.figure), legend + [("others", GREY, others)] * bool(others and legend))


def histogram(values: np.ndarray, groups: Sequence[str | None], name: str, colours: dict[str, str]) -> Plot:
    """Of values from 0 to 1, leaving out NaN."""
    axes, legend = _axes(name, "People"), []
    for group, colour in [*colours.items(), (None, GREY)]:
        chosen = values[np.array([one == group for one in groups]) & ~np.isnan(values)]
        if len(chosen):
            axes.hist(chosen, 20, range=(0, 1), histtype="stepfilled", color=colour, alpha=0.5)
            legend.append((group or "unlabelled", colour, len(chosen)))
    return Plot(_picture(axes.figure), legend)


def roc(cases: np.ndarray, scores: np.ndarray) -> Plot:
    """`cases` is a mask of the people who are."""
    axes, thresholds = _axes("1 − specificity", "Sensitivity"), np.append(np.unique(scores), np.inf)
    rates = (
        1 - np.searchsorted(np.sort(scores[group]), thresholds) / group.sum() for group in (~cases, cases)
    )
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--")
    axes.plot(*rates, color=BLUE, linewidth=2)
    return Plot(_picture(axes.figure), [])


def permutations(null: np.ndarray, value: float, name: str) -> Plot:
    axes = _axes(name, "Shuffles")
    axes.hist(null, 30, histtype="stepfilled", color=GREY)
    axes.axvline(value, color=RED, linewidth=2)
    return Plot(_picture(axes.figure), [("shuffled labels", GREY, len(null)), ("the true labels", RED, 0)])


def glass_brain(atlas: Atlas, edges: np.ndarray, signs: np.ndarray) -> str:
    """Some edges on nilearn's glass brain: red where the sign is positive, and blue where it is negative."""
    from nilearn.plotting import plot_connectome

    weights = np.zeros(atlas.n_edges)
    weights[edges] = signs
    used = np.unique([ends[edges] for ends in edge_parcels(atlas.n_parcels)])
    figure = Figure((10, 3.6))
    plot_connectome(
        to_matrices(np.sign(weights))[np.ix_(used, used)],
        np.asarray(atlas.centroids)[used],
        node_color=INK,
        node_size=18,
        edge_cmap="RdBu_r",
        edge_vmin=-1.3,
        edge_vmax=1.3,
        edge_kwargs={"linewidth": 2},
        colorbar=False,
        figure=figure,
    )
    return _picture(figure)


def _axes(across: str, up: str) -> Axes:
    axes = Figure((4.6, 3.6)).add_axes((0.16, 0.14, 0.81, 0.83))
    axes.set_xlabel(across, color=INK, size=10)
    axes.set_ylabel(up, color=INK, size=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(color=GREY, labelcolor=INK, labelsize=9)
    return axes


def _picture(figure: Any) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=150)
    return _url(file)


def _url(file: io.BytesIO) -> str:
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
