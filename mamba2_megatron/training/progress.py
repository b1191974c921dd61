"""Where a run stands, apart from its tensors."""

import math
import statistics
from dataclasses import dataclass, field

# A spike is judged against the median of this many losses.
LOSS_WINDOW = 20
# A loss is unusual this far above that: in nats, and in median deviations, for noisy runs.
UNUSUAL_RISE = 0.5
UNUSUAL_DEVIATIONS = 10


@dataclass
class Progress:
    """Checkpoints store these fields by name, so a new one needs a default."""

    step: int = 0  # steps taken, skipped ones included
    samples: int = 0  # the run's number for the next sample to read
    tokens: int = 0
    updates: int = 0  # steps that changed the weights
    skips_in_a_row: int = 0
    rollbacks: int = 0
    recent_losses: list[float] = field(default_factory=list)

    def usual_loss(self) -> float:
        """Infinite until there are enough losses to tell."""
        enough = len(self.recent_losses) >= LOSS_WINDOW // 2
        return statistics.median(self.recent_losses) if enough else math.inf

    def is_unusual(self, loss: float) -> bool:
        """Worth a line in the log. Only `guard.spike_factor` decides on a rollback."""
        usual = self.usual_loss()
        if not loss > usual + UNUSUAL_RISE:
            return False
        deviation = statistics.median(abs(recent - usual) for recent in self.recent_losses)
        return loss > usual + UNUSUAL_DEVIATIONS * deviation

    def forget_losses(self) -> None:
        """Other data, or another rotary base, may raise the loss without any spike."""
        self.recent_losses = []

    def advance(self, samples: int, seq_len: int, loss: float, skipped: bool) -> None:
        self.step += 1
        self.samples += samples
        self.tokens += samples * seq_len
        if skipped:
            self.skips_in_a_row += 1
        else:
            self.skips_in_a_row = 0
            self.updates += 1
            self.recent_losses = [*self.recent_losses, loss][-LOSS_WINDOW:]
