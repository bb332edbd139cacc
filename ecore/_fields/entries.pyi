from typing import Any, final

from ecore._fields import Ragged, Text

@final
class Entries: ...

def as_entries(spec: Text | Ragged, value: Any, shape: tuple[int, ...], name: str) -> Entries: ...
