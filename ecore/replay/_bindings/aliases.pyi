from typing import final

from ecore.replay._bindings.batch import Nest

@final
class AliasWatch:
    def __new__(cls, obs: Nest, next_obs: Nest, num_envs: int) -> AliasWatch: ...
    has_suspect: bool
