"""Schedules for CUDA and Vulkan. None assumes a subgroup width that the target does not fix."""
