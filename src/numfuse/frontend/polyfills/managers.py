"""What `contextlib.contextmanager` makes of a generator."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any


class Manager:
    def __init__(self, steps: Generator[Any, None, None]) -> None:
        self.steps = steps

    def __enter__(self) -> Any:
        if (entered := next(self.steps, self)) is self:
            raise RuntimeError("generator didn't yield")
        return entered

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        try:
            self.steps.send(None) if error is None else self.steps.throw(error)
        except StopIteration:
            return error is not None
        raise RuntimeError("generator didn't stop")
