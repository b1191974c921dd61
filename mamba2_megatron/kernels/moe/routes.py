"""Which token goes to which expert."""

from typing import NamedTuple

from torch import Tensor

NOWHERE = -1  # as a choice: no expert of these


class Routes(NamedTuple):
    """Each of T tokens makes k choices. Each choice gets a row, and the rows are sorted by expert.

    All are int32. An expert's rows are in the order of their tokens. There may be spare rows after
    the last expert's, which hold nothing.
    """

    choice_of_row: Tensor  # (rows,) as token * k + the choice's place among the token's
    row_of_choice: Tensor  # (T, k), or NOWHERE
    ends: Tensor  # (experts,) the row after each expert's last
