"""Runs collectives, on MPI and on NCCL. Neither library is loaded before a process group starts."""
