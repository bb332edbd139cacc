"""Arrays, dtypes, mappings and tables from JAX, torch, TensorDict and pandas."""

import numpy as np
import pytest

import ecore
from ecore import Field, ReplayBuffer, compat
from ecore._core.convert import as_array

NESTED = {"arm": Field(2), "camera": {"depth": Field((), "uint8")}}


class Three:
    def __index__(self):
        return 3


class OnlyDlpack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_an_index_is_a_number():
    assert Field(Three()) == Field((Three(),)) == Field(3)
    buffer = ReplayBuffer(Three(), obs=Field(), action=Field((), "int64"))
    assert buffer.get(buffer.add(0, Three(), 0, 1, False))["action"] == 3
    assert len(buffer.sample(Three())["obs"]) == buffer.capacity == 3
    assert ecore.EpisodicMemory(Three(), Three()).dim == 3


class OnDevice(OnlyDlpack):
    """As the array API has it, its numbers reach the host only if `dl_device` asks for that."""

    def __dlpack__(self, *, dl_device=None, **options):
        if dl_device != (1, 0):
            raise BufferError("the array is on a device")
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return 2, 0


def refusing_numpy(cls):
    def refuse(self, *arguments, **options):
        raise TypeError("implicit conversion is not allowed")

    return type(cls.__name__, (cls,), {"__array__": refuse})


@pytest.mark.parametrize(
    "cls", [OnlyDlpack, OnDevice, refusing_numpy(OnlyDlpack), refusing_numpy(OnDevice)]
)
def test_dlpack_is_enough(cls):
    assert as_array(cls(np.arange(3)), np.dtype("f4"), "x").tolist() == [0, 1, 2]


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("library", ["jax.numpy", "torch"])
def test_small_floats_serve_as_priorities_observations_and_keys(library, dtype):
    module = pytest.importorskip(library)
    values = module.asarray([[0.5, 2.0], [1.0, 4.0]], dtype=getattr(module, dtype))
    sampler = ecore.Prioritized(epsilon=0)
    buffer = ReplayBuffer(4, obs=Field(2), action=Field(), sampler=sampler, gamma=values[0, 0])
    handles = buffer.extend(values, 0, values[1], list(values), False)
    buffer.update_priorities(handles, values[0])
    batch = buffer.get(handles)
    assert batch["obs"].tolist() == batch["next_obs"].tolist() == [[0.5, 2], [1, 4]]
    assert (buffer.get_priorities(handles).tolist(), buffer.gamma) == ([0.5, 2], 0.5)

    memory = ecore.EpisodicMemory(4, 2, backend="kdtree")
    memory.write(values, values[1])
    assert memory.lookup([1, 4]) == 4
    familiar = compat.ReplayBuffer(4)
    familiar.add(values[0], 0, values[1, 1], values[1], False)
    assert familiar.sample(1)[0].tolist() == [[0.5, 2]]
    with pytest.raises(TypeError, match="declare float32"):
        ReplayBuffer(4, obs=Field(2, values.dtype), action=Field())


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["bool", "uint8", "int32", "float16", "float32"])
@pytest.mark.parametrize("library", ["jax.numpy", "torch"])
def test_their_dtypes_shapes_and_scalars_declare_fields(library, name):
    module = pytest.importorskip(library)
    dtype, shape = getattr(module, name), module.zeros((2, 4)).shape
    assert Field(shape, dtype) == Field((2, 4), name)
    frames = ecore.Frames(shape, dtype, stack=module.asarray(2), compress=module.asarray(True))
    assert frames == ecore.Frames((2, 4), name, stack=2, compress=True)
    memory = ecore.DifferentiableDictionary(2, 1, payload_dtype=dtype)
    assert memory.get(memory.write([0], 0, payloads=1))["payload"].dtype == name


@pytest.mark.heavy
def test_a_jax_key_is_a_seed():
    jax = pytest.importorskip("jax")
    keys = [
        ecore.RandomProjection(9, 8, seed=seed)(np.arange(9)).tolist()
        for seed in (jax.random.PRNGKey(5), [0, 5], jax.random.PRNGKey(6))
    ]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.heavy
def test_a_tensordict_serves_wherever_a_dict_does():
    tensordict, torch = pytest.importorskip("tensordict"), pytest.importorskip("torch")

    def state(first):
        parts = {"arm": first + torch.arange(6.0).view(3, 2), "camera": {"depth": torch.ones(3)}}
        return tensordict.TensorDict(parts, [3])

    declared = dict.fromkeys(("obs", "action", "extras"), NESTED)
    buffer = ReplayBuffer(9, **declared, num_envs=3, autoreset="same_step")
    info = tensordict.TensorDict({"final_obs": state(30)}, [3])
    ended = torch.tensor([False, True, False])
    handles = buffer.add(
        state(0), state(10), [0] * 3, state(20), ended, 0, extras=state(0), info=info
    )
    buffer.set_extras(handles, state(40).select("arm"))
    out = tensordict.TensorDict({"next_obs": {"arm": torch.zeros(3, 2)}}, [3])
    batch = buffer.get(handles, out=out)
    assert out["next_obs", "arm"][:, 0].tolist() == [20, 32, 24]
    assert [batch[key]["arm"][0, 0] for key in declared] == [0, 10, 40]

    familiar = compat.ReplayBuffer(4)
    familiar.add(state(0)[1], 0, 0, state(1)[1], False)
    assert familiar.sample(1)[3]["arm"].tolist() == [[3, 4]]
    flat = ReplayBuffer(4, obs=Field(2), action=Field())
    with pytest.raises(TypeError, match="obs must hold real numbers, got TensorDict"):
        flat.add(state(0), 0, 0, [0, 0], False)


@pytest.mark.heavy
def test_pandas_tables_and_columns_are_read_by_position():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"x": [0.5, 1.5], "lit": [True, False]}, index=[9, 4])
    nullable = pandas.Series([3, 4], dtype="Int32", index=[1, 0])
    vectors = pandas.Series([np.zeros(2), np.ones(2)], index=[7, 8])
    buffer = ReplayBuffer(
        4,
        obs={"x": Field(), "lit": Field((), pandas.BooleanDtype())},
        action=Field((), nullable.dtype),
        extras={"row": Field(2), "vector": Field(2)},
        sampler=ecore.Prioritized(epsilon=0),
        snapshots=True,
    )
    options = {"extras": {"row": table, "vector": vectors}, "priority": table["x"]}
    options["snapshot"] = pandas.Series([b"a", b"b"], index=[1, 0])
    handles = buffer.extend(table, nullable, table["x"], table.to_dict("records"), False, **options)
    batch = buffer.get(pandas.Series(handles))
    assert batch["obs"]["x"].tolist() == batch["next_obs"]["x"].tolist() == [0.5, 1.5]
    assert batch["action"].tolist() == [3, 4]
    assert batch["extras"]["row"].tolist() == [[0.5, 1], [1.5, 0]]
    assert batch["extras"]["vector"].tolist() == [[0, 0], [1, 1]]
    assert buffer.get_priorities(handles).tolist() == [0.5, 1.5]
    assert buffer.get_snapshots(handles) == [b"a", b"b"]
    extras = {"row": [0, 0], "vector": [0, 0]}
    one = buffer.add(table.iloc[1], 0, 0, table.iloc[0], False, extras=extras)
    assert buffer.get(one)["obs"]["x"] == 1.5
    with pytest.raises((TypeError, ValueError), match=r"action must .* at index 1"):
        buffer.extend(table, nullable.shift(-1), [0, 0], table, False, **options)
