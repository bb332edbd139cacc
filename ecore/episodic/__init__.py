"""Episodic memories: LRU tables that are searched by k nearest neighbours."""

from ecore.episodic._count_based import CountBasedMemory, ValuesAndBonuses
from ecore.episodic._dictionary import DifferentiableDictionary, ForwardPass, Gradients
from ecore.episodic._episodic_novelty import EpisodicNovelty
from ecore.episodic._graph_memory import GraphMemory, GraphReading
from ecore.episodic._memory import EpisodicMemory, Reading
from ecore.episodic._random_projection import RandomProjection
from ecore.episodic._valued import Neighbors

__all__ = [
    "CountBasedMemory",
    "DifferentiableDictionary",
    "EpisodicMemory",
    "EpisodicNovelty",
    "ForwardPass",
    "Gradients",
    "GraphMemory",
    "GraphReading",
    "Neighbors",
    "RandomProjection",
    "Reading",
    "ValuesAndBonuses",
]
