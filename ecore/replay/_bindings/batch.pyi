from typing import Any, final

from numpy.typing import DTypeLike

OUTPUTS: dict[str, tuple[int, str]]

@final
class Nest:
    @staticmethod
    def leaf(
        name: str, index: int, dtype: DTypeLike, shape: tuple[int, ...] = (), *,
        timed: bool = False, broadcast: bool = False, one_longer: bool = False,
    ) -> Nest: ...  # fmt: skip
    def of_any_length(self, spec: Any, column: int) -> Nest: ...
    @staticmethod
    def branch(
        name: str, children: dict[str, Nest] | tuple[Nest, ...], left_out: tuple[str, ...] = ()
    ) -> Nest: ...

@final
class OutputArrays: ...

def copied_to(batch: Any, out: Any) -> Any: ...
