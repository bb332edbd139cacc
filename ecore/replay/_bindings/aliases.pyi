from typing import final

@final
class AliasWatch: ...
