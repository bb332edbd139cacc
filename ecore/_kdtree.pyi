from typing import final

from ecore._keys import Keys

@final
class KdTree:
    def __init__(self, keys: Keys) -> None: ...
    @property
    def bytes_read(self) -> int: ...
