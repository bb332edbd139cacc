"""ecore's memories in torch programs."""

from ecore.integrations.torch._device.buffer import DeviceReplayBuffer
from ecore.integrations.torch._dictionary import DictionaryModule
from ecore.integrations.torch._prefetcher import Prefetcher
from ecore.integrations.torch._tensors import to_tensors

__all__ = ["DeviceReplayBuffer", "DictionaryModule", "Prefetcher", "to_tensors"]
