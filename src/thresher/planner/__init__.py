"""Predicts how vLLM divides a GPU's memory, from a model's config.json. No torch."""

from thresher.planner.api import plan
from thresher.planner.result import MemoryPlan
from thresher.planner.settings import EngineSettings

__all__ = ["EngineSettings", "MemoryPlan", "plan"]
