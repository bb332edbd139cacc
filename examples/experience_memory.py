"""An experience memory for a language agent.

The agent keeps a lesson from each task, under the task's embedding. It recalls the lessons that are
near a new task and belong to the same user, prefers those that have helped, and moves their values
towards the reward that follows. `embed` stands in for a sentence encoder.

`recall` reads every entry's user. With many entries and few users, make each user an action
instead: each then has a table and a capacity of their own.
"""

import zlib

import numpy as np

import ecore

lessons = ecore.EpisodicMemory(
    10_000, 64, metric="cosine", extras={"user": ecore.Field((), "int64"), "lesson": ecore.Text()}
)


def embed(text):
    return np.bincount([zlib.crc32(word.encode()) % 64 for word in text.split()], minlength=64)


def remember(user, task, lesson):
    # Without merge=False, two users' lessons for the same task would merge.
    lessons.write(embed(task), 0.5, extras={"user": user, "lesson": lesson}, merge=False)


def recall(user, task, count=1):
    stored = lessons.handles()
    own = stored[lessons.get(stored, fields="extras.user")["extras"]["user"] == user]
    near = lessons.query(embed(task), k=8, among=own, radius=1)  # A cosine of at least 0.5.
    found = near.handles >= 0
    best = near.handles[found][np.argsort(-near.values[found], kind="stable")[:count]]
    return best, lessons.get(best)["extras"]["lesson"].tolist()


def reinforce(used, reward, rate=0.3):
    values = lessons.get(used, fields="value")["value"]
    lessons.set_values(used, values + rate * (reward - values))


if __name__ == "__main__":
    remember(1, "book a flight to Oslo", "Take the cheapest fare.")
    remember(1, "book a flight to Rome", "Ask about luggage first.")
    remember(2, "book a flight to Oslo", "Use the company card.")

    used, advice = recall(1, "book a flight to Oslo")
    assert advice == ["Take the cheapest fare."]
    reinforce(used, reward=0)  # That went badly.

    assert recall(1, "book a flight to Oslo")[1] == ["Ask about luggage first."]
    assert recall(2, "book a flight to Oslo", count=5)[1] == ["Use the company card."]
    assert recall(2, "water the plants")[1] == []
