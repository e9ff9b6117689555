"""An error on one rank becomes an error on all of them, so that they can still save a checkpoint together."""

import copy
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from trainer.errors import TrainerError
from trainer.runtime.group import Group


class HeldError:
    """Holds this rank's first error, while it keeps pace with the other ranks. A lone rank raises at once."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.error: Exception | None = None

    @contextmanager
    def holding(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.group.size == 1:
                raise
            self.error = self.error or error

    def raise_on_all_ranks(self) -> None:
        """All ranks call it together. It does nothing if none holds an error."""
        relayed = [error for error in self.group.gather(self._copy_for_others()) if error]
        if relayed:
            error = self.error or relayed[0]
            vars(error)["on_all_ranks"] = True
            raise error

    def _copy_for_others(self) -> TrainerError | None:
        """A user's own exception may not survive pickling, so it travels as text."""
        if self.error is None:
            return None
        if isinstance(self.error, TrainerError):
            error = copy.copy(self.error)
        else:
            error = TrainerError(f"rank {self.group.rank} failed:\n{''.join(traceback.format_exception(self.error))}")
        error.relayed = True
        return error


@contextmanager
def failing_together(group: Group) -> Iterator[None]:
    """If the block fails on any rank, it fails on all."""
    held = HeldError(group)
    with held.holding():
        yield
    held.raise_on_all_ranks()


def ask_first_rank(group: Group, work: Callable[[], Any]) -> Any:
    """Runs a user's code once. Every rank gets its result, or fails with it."""
    held = HeldError(group)

    def attempt() -> Any:
        with held.holding():
            return work()

    result = group.on_first_rank(attempt)
    held.raise_on_all_ranks()
    return result


def is_on_all_ranks(error: object, group: Group) -> bool:
    """Otherwise the other ranks may be waiting in a collective, and nothing more can be done together."""
    return group.size == 1 or "on_all_ranks" in vars(error)
