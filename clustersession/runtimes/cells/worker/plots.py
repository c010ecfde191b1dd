"""The Matplotlib backend of cell workers, with which `plt.show()` displays in the notebook."""

from matplotlib.backends.backend_agg import FigureCanvasAgg as FigureCanvas

from clustersession.rank.displays import show_figures

__all__ = ["FigureCanvas", "show"]


def show(*_: object, **__: object) -> None:
    show_figures()
