"""For the peers that have a method to forget their averages."""

from ..extend import Optimizer


def restart(optimizer: Optimizer) -> None:
    """Zeroes every slot and step count. A weight keeps its low bits and its average."""
    for state in optimizer.state.values():
        for name in (*optimizer.slots, "step"):
            if name in state:
                state[name].zero_()
