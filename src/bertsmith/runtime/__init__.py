"""Devices, precision, threads and ranks."""
