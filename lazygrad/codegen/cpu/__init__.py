"""Schedules for CPUs: blocks are tasks for a thread pool, and vectors are explicit."""
