from typing import final

from ecore.replay._bindings.batch import Nest

@final
class InfoReader:
    def __new__(cls, next_obs: Nest, autoreset: str) -> InfoReader: ...
