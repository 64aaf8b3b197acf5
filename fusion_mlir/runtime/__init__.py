"""Devices, buffers and compiled programs. Nothing here imports the compiler."""
