from typing import final

@final
class WaitingCall: ...
