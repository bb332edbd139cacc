"""Takes an argument apart along the dicts and tuples of its declaration."""

from ecore._core.convert cimport as_mapping

from collections.abc import Mapping

import numpy as np

from ecore._fields import Ragged


cdef object tuple_parts(Py_ssize_t length, object value, str name):
    """A tuple or a list of this length."""
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{name} must be a tuple, got {type(value).__name__}")
    if len(value) != length:
        raise ValueError(f"{name} must have {length} items, got {len(value)}")
    return value


cdef dict dict_parts(dict keys, tuple left_out, object value, bint partial, str name):
    """A dict that has these keys, unless `partial`, and no others but those that are left out."""
    cdef dict parts = value if type(value) is dict else as_mapping(value)
    cdef Py_ssize_t found = 0
    if parts is None:
        raise TypeError(
            f"{name} must be a dict with the keys {list(keys)}, got {type(value).__name__}"
        )
    for key in parts:
        if key in keys:
            found += 1
        elif key not in left_out:
            advice = "" if partial else f", or declare {key!r}: None to have it left out"
            raise ValueError(f"{name} has the unknown key {key!r}: give only {list(keys)}{advice}")
    if not partial and found != len(keys):
        raise ValueError(f"{name} lacks the keys {[key for key in keys if key not in parts]}")
    return parts


cdef object by_key(dict keys, tuple left_out, object value, bint partial, str name):
    """Turns a list of dicts, one for each row, into a dict of lists. Anything else stays."""
    if not isinstance(value, (list, tuple)) and getattr(value, "dtype", None) != object:
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return value.item()
    cdef list items = list(value)
    if items and not isinstance(items[0], (list, tuple, np.ndarray, np.void, Mapping)):
        return value
    for row, item in enumerate(items):
        item = by_key(keys, left_out, item, partial, name)
        items[row] = dict_parts(keys, left_out, item, partial, f"row {row} of {name}")
    given = [key for key in keys if not partial or any([key in item for item in items])]
    return {key: [item.get(key) for item in items] for key in given}


cdef object by_leaf(dict keys, tuple left_out, object value, bint partial, str name):
    """Turns samples of Gymnasium's Graph or Sequence, at any depth, into a dict of their parts."""
    if isinstance(value, tuple) and hasattr(value, "edge_links"):
        return {key: () if part is None else part for key, part in value._asdict().items()}
    if not isinstance(value, (list, tuple)) and getattr(value, "dtype", None) != object:
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return by_leaf(keys, left_out, value.item(), partial, name)
    is_element = any([not isinstance(part, (list, tuple, Mapping)) for part in value])
    if is_element and type(value) is tuple and tuple(keys) == tuple(range(len(value))):
        return dict(enumerate(value))  # A Tuple in a Sequence is declared as a dict by index.
    items = [by_leaf(keys, left_out, item, partial, name) for item in value]
    items = [dict_parts(keys, left_out, item, partial, name) for item in items]
    given = [key for key in keys if not partial or any([key in item for item in items])]
    return {key: [item.get(key) for item in items] for key in given}


cdef bint is_all_ragged(object tree, dict kinds) except -1:
    if not isinstance(tree, (dict, tuple)):
        return isinstance(kinds[tree], Ragged)
    parts = tree.values() if isinstance(tree, dict) else tree
    found = [is_all_ragged(part, kinds) for part in parts if part is not None]
    return len(found) > 0 and all(found)


cdef list split(object tree, dict kinds, object value, str name, bint is_batch, bint partial):
    """For each leaf of a nest that the argument gives: the leaf, its value, and its name in errors.

    In the nest's dicts, None marks a key that is left out. With `partial`, dicts may lack keys.
    `kinds` says what each leaf holds.
    """
    cdef list found = []
    if isinstance(tree, tuple):
        for i, part in enumerate(tuple_parts(len(tree), value, name)):
            found += split(tree[i], kinds, part, f"{name}[{i}]", is_batch, partial)
    elif isinstance(tree, dict):
        keys = {key: part for key, part in tree.items() if part is not None}
        left_out = () if len(keys) == len(tree) else tuple(tree.keys() - keys)
        if type(value) is not dict and is_all_ragged(keys, kinds):
            value = by_leaf(keys, left_out, value, partial, name)
        if is_batch and type(value) is not dict:
            value = by_key(keys, left_out, value, partial, name)
        for key, part in dict_parts(keys, left_out, value, partial, name).items():
            if key in keys:
                found += split(keys[key], kinds, part, f"{name}[{key!r}]", is_batch, partial)
    else:
        found.append((tree, value, name))
    return found
