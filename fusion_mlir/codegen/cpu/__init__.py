"""Schedules for CPUs: vectorised loop nests, tiled into workgroups for the cores."""
