"""The example's Dagster code location."""

from example_pipeline.assets import defs

__all__ = ["defs"]
