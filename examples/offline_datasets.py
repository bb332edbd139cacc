"""Functions that read common layouts of offline data into a buffer. Copy one and change it.

Each takes an open file, such as `h5py.File(path)` or `zarr.open_group(path, mode="r")`, and passes
its `options` on to ReplayBuffer.
"""

import numpy as np

import ecore


def from_d4rl(data, part=65_536, **options):
    """Reads D4RL-style flat arrays, with "terminals" and often "timeouts" of any dtype.

    It reads `part` rows at a time, from an HDF5 file, a zarr group or a dict of arrays, which may
    be memory-mapped.

    Without "next_observations" the next row has a step's successor, except after a timeout, where
    it opens another episode. Such a step has no known outcome, so it is left out. A terminal step
    stays, as its target does not use `next_obs`.
    """

    def flags(name):
        return np.ravel(data[name][:]) != 0 if name in data else np.zeros(count, bool)

    count, has_next = data["rewards"].shape[0], "next_observations" in data
    terminated, truncated = flags("terminals"), flags("timeouts")
    truncated[-1] = True
    truncated &= ~terminated
    keep = has_next | ~truncated
    truncated |= np.append(~keep[1:], False) & ~terminated  # The step before one that is left out.

    obs, action = (
        ecore.Field(data[k].shape[1:], data[k].dtype) for k in ("observations", "actions")
    )
    buffer = ecore.ReplayBuffer(count, obs=obs, action=action, **options)
    for start in range(0, count, part):
        rows = slice(start, start + part)
        seen, kept = data["observations"][start : rows.stop + 1], np.flatnonzero(keep[rows])
        following = np.minimum(kept + 1, len(seen) - 1)
        next_obs = data["next_observations"][rows][kept] if has_next else seen[following]
        step = seen[kept], data["actions"][rows][kept], np.ravel(data["rewards"][rows])[kept]
        buffer.extend(*step, next_obs, terminated[rows][kept], truncated[rows][kept])
    return buffer


def from_robomimic(file, keys, split=None, **options):
    """Reads robomimic's demonstrations, with the observations that `keys` names.

    Each is a group data/demo_N, with actions, rewards, dones and a group of observations. mask/NAME
    lists the demonstrations of a split. In a file without next_obs, a demonstration's last step has
    no known outcome, and stays only if it is terminal.
    """
    names = file["data"] if split is None else file["mask"][split].asstr()[:]
    demos = [file["data"][name] for name in sorted(names, key=lambda name: int(name[5:]))]

    def declare(array):
        if array.dtype == np.uint8 and array.ndim == 4:
            return ecore.Frames(array.shape[1:], compress=True)
        return ecore.Field(array.shape[1:], array.dtype)

    obs, action = {key: declare(demos[0]["obs"][key]) for key in keys}, declare(demos[0]["actions"])
    capacity = sum(len(demo["actions"]) for demo in demos)
    buffer = ecore.ReplayBuffer(capacity, obs=obs, action=action, **options)
    for demo in demos:
        done, seen = demo["dones"][:] != 0, {key: demo["obs"][key][:] for key in keys}
        count = len(done) if "next_obs" in demo or done[-1] else len(done) - 1
        if "next_obs" in demo:
            next_obs = {key: demo["next_obs"][key][:] for key in keys}
        else:
            following = np.minimum(np.arange(count) + 1, len(done) - 1)
            next_obs = {key: seen[key][following] for key in keys}
        obs = {key: seen[key][:count] for key in keys}
        buffer.extend(obs, demo["actions"][:count], demo["rewards"][:count], next_obs, done[:count])
        buffer.end_episodes()
    return buffer


def from_zarr(root, keys, **options):
    """Reads Diffusion Policy's flat arrays under "data", split at "meta/episode_ends".

    They hold no rewards and no final observations. Imitation needs every action, so this declares
    no `obs`, and keeps what was seen in `extras`. That way no step claims a `next_obs` that was
    never observed.
    """
    data, ends = root["data"], root["meta/episode_ends"][:].tolist()
    fields = {key: ecore.Field(data[key].shape[1:], data[key].dtype) for key in ("action", *keys)}
    action = fields.pop("action")
    buffer = ecore.ReplayBuffer(ends[-1], obs={}, action=action, extras=fields, **options)
    for start, end in zip([0, *ends], ends, strict=False):
        seen = {key: data[key][start:end] for key in keys}
        buffer.extend({}, data["action"][start:end], np.zeros(end - start), {}, False, extras=seen)
        buffer.end_episodes()
    return buffer
