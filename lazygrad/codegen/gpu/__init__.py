"""Schedules for blocks of threads, which CUDA and OpenCL share."""
