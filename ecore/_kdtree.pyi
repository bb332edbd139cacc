from typing import final

from ecore._keys import Keys

@final
class KdTree:
    def __new__(cls, keys: Keys) -> KdTree: ...
    @property
    def bytes_read(self) -> int: ...
