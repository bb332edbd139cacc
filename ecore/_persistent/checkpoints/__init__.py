"""Checkpoints: a folder that holds an object's state, and takes in only what has changed.

Each array of the state is cut into numbered items, and arrays whose items change together form a
table. A segment is a file with some items of one table, and is never changed. The manifest lists
each table's segments, of which the newest that has an item counts. It is replaced last.

| Module | Job |
|---|---|
| `manifest`, `segments` | The two kinds of file |
| `changes` | Finds the items that changed, while the object is locked |
| `update`, `ledger` | Writes them, and moves what is still needed out of wasteful segments |
| `folder` | Who may write a folder, and what may be deleted from it |
| `series` | One object's successive checkpoints, and their futures |
| `reading` | A folder as a source for loading |
"""
