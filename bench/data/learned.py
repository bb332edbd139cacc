"""Keys that neural networks made, computed once and cached: of sentences, and of Atari frames."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Callable

import numpy as np

from bench.data.atari import CACHE, recording
from bench.data.keys import Keys

TEXT_MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES = 56_000
CONV_FRAMES = 140_000


def _cached(name: str, make: Callable[[], Keys]) -> Keys:
    path = CACHE / f"{name}.npy"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.npy")
        keys = make()
        first_seen = np.unique(keys.view(f"V{keys[0].nbytes}").ravel(), return_index=True)[1]
        np.save(partial, keys[np.sort(first_seen)])
        partial.replace(path)
    return np.load(path)


def text_keys() -> Keys:
    """Distinct unit vectors of width 384: Debian's package summaries, in random order.

    The first call needs APT's package lists, and downloads the model.
    """
    return _cached("text-keys", _embed_summaries)


def conv_keys() -> Keys:
    """Distinct keys of width 128, which drift: their autoencoder learns as it writes them."""
    return _cached("conv-keys", _encode_while_training)


def _embed_summaries() -> Keys:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    onnxruntime.disable_telemetry_events()
    packages = subprocess.check_output(["apt-cache", "dumpavail"], text=True)
    summaries = sorted(
        set(re.findall(r"^Description(?:-en)?: (.+)", packages.replace("\r", ""), re.M))
    )
    if len(summaries) < SENTENCES:
        raise RuntimeError(f"APT lists only {len(summaries)} summaries: run `apt-get update`")
    chosen = np.random.default_rng(0).permutation(len(summaries))[:SENTENCES]

    tokenizer = Tokenizer.from_file(hf_hub_download(TEXT_MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokens = [tokenizer.encode(summaries[i]).ids for i in chosen]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    path = hf_hub_download(TEXT_MODEL, "onnx/model_quantized.onnx")
    model = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    # Sentences of one length go together, so that none is padded.
    keys = np.empty((SENTENCES, 384), np.float32)
    lengths = np.array([len(ids) for ids in tokens])
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        for rows in np.array_split(alike, 1 + len(alike) // 32):
            ids = np.array([tokens[row] for row in rows])
            inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
            keys[rows] = model.run(None, inputs)[0].mean(axis=1)
    return keys / np.linalg.norm(keys, axis=1, keepdims=True)


def _encode_while_training() -> Keys:
    import torch
    from torch import nn

    torch.manual_seed(0)
    encoder = nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 9 * 9, 128)),
    )
    decoder = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 42 * 42))
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 1e-3, fused=True)
    frames, rng = recording("ms_pacman", CONV_FRAMES).frames, np.random.default_rng(0)

    def shrunk(rows: np.ndarray) -> torch.Tensor:
        return nn.functional.avg_pool2d(torch.from_numpy(frames[rows])[:, None] / 255, 2)

    background = shrunk(np.arange(1000)).mean(dim=0)
    keys = []
    for rows in np.arange(CONV_FRAMES).reshape(-1, 50):
        with torch.no_grad():
            keys.append(encoder(8 * (shrunk(rows) - background)).numpy())
        batch = 8 * (shrunk(rng.integers(rows[-1] + 1, size=32)) - background)
        optimizer.zero_grad()
        nn.functional.mse_loss(decoder(encoder(batch)), batch.flatten(1)).backward()
        optimizer.step()
    return np.concatenate(keys)
