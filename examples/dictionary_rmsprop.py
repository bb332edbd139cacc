"""RMSprop for a differentiable dictionary, in place of `DictionaryModule.step`'s plain descent.

`take_gradients` gives each entry's handle and its summed gradient: the key's, and last the value's.
An entry's mean square changes only when it has a gradient.
"""

import numpy as np
import torch

import ecore
from ecore.integrations.torch import DictionaryModule

mean_squares = {}


def rmsprop_step(head, decay=0.99, epsilon=1e-8):
    handles, gradients = head.take_gradients()
    for handle, row in zip(handles.tolist(), gradients, strict=True):
        mean_squares[handle] = decay * mean_squares.get(handle, 0) + (1 - decay) * row**2
        row /= np.sqrt(mean_squares[handle]) + epsilon
    head.dictionary.apply_gradients(
        handles, gradients[:, :-1], gradients[:, -1], learning_rate=head.learning_rate
    )
    if len(mean_squares) > 2 * len(head.dictionary):  # Forget the entries that were evicted.
        for handle in mean_squares.keys() - set(head.dictionary.handles().tolist()):
            del mean_squares[handle]


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    dictionary = ecore.DifferentiableDictionary(10_000, 8, k=5)
    dictionary.write(rng.normal(size=(100, 8)), rng.normal(size=100))
    head = DictionaryModule(dictionary, learning_rate=0.01)

    embeddings, returns = torch.tensor(rng.normal(size=(16, 8))), torch.tensor(rng.normal(size=16))
    losses = []
    for _ in range(30):
        loss = (head(embeddings) - returns).square().mean()
        loss.backward()
        rmsprop_step(head)
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 4
