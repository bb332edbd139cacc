"""What the owner tells a collector in words: warnings, and the errors of its own."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from typing import NamedTuple, NoReturn

from ecore.replay._bindings.queue import REPLY_BYTES


class Failure(NamedTuple):
    """An error of the owner's. Its class may be one that cannot cross to another process."""

    pickled: bytes
    text: str
    may_pass: bool  # Whether it is of a kind that can go away by itself.

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        # It must fit a reply beside any warnings, at up to four bytes a character.
        text = "".join(traceback.format_exception(error))[-REPLY_BYTES // 8 :]
        fits = len(pickled) <= REPLY_BYTES // 4
        return cls(pickled if fits else b"", text, isinstance(error, MemoryError | OSError))

    def throw(self, explanation: str) -> NoReturn:
        cause = RuntimeError(f"{explanation}. In the buffer's owner:\n{self.text}")
        try:
            error = pickle.loads(self.pickled)
        except Exception:
            raise cause from None
        raise error from cause


class Reply(NamedTuple):
    warnings: list[str]
    failure: Failure | None
    discarded: int
