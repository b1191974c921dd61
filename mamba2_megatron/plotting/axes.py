"""What the panels share: labels that stay text, and ticks that stay apart."""

from collections.abc import Callable

from matplotlib.axis import Axis
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter


def literal(text: str) -> str:
    """matplotlib reads what stands between two dollars as TeX."""
    return text.replace("$", r"\$")


def tick_counts(axis: Axis) -> None:
    """For steps and tokens: whole numbers, such as 25k."""
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=True, min_n_ticks=1))
    axis.set_major_formatter(EngFormatter(sep=""))


def choose_scale(axis: Axis, set_scale: Callable[[str], None]) -> None:
    """Logarithmic, unless the range is too narrow to hold two of its labels."""
    low, high = axis.get_data_interval()
    if high > 4 * low and high > 0:
        set_scale("log")
        tick_powers(axis, low, high)
    else:
        axis.set_major_locator(MaxNLocator(4))


def tick_powers(axis: Axis, low: float, high: float) -> None:
    """For a logarithmic axis."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 50 * low else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())
