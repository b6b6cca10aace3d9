"""Kernels follow a target's features, and not the number that NVIDIA gives its card."""

import dataclasses

import pytest
from codegen.templates import templates

import lazygrad
from lazygrad.engine import inspect
from lazygrad.graph.target import H100, OPENCL_GPU, with_capability


@pytest.mark.parametrize(
    "target, capability, expected",
    [
        (H100, 75, "has_ptx"),
        (H100, 86, "has_ptx has_mma"),
        (H100, 90, "has_ptx has_mma has_wgmma overlaps_kernels"),
        (H100, 120, "has_ptx has_mma overlaps_kernels"),
        (OPENCL_GPU, 90, "has_ptx has_mma"),
        (OPENCL_GPU, 0, ""),
    ],
)
def test_features_of_a_capability(target, capability, expected):
    card = with_capability(target, capability)
    assert [x for x in ("has_ptx", "has_mma", "has_wgmma", "overlaps_kernels") if getattr(card, x)] == expected.split()


def test_no_pass_reads_the_capability(monkeypatch):
    results = [x for group in templates("cpu", lazygrad.bfloat16).values() for x in group]

    def sources(target):
        monkeypatch.setattr(inspect, "target_for", lambda _: target)
        return [kernel.source for kernel in lazygrad.kernels(*results, backend="cuda")]

    assert sources(dataclasses.replace(H100, capability=0)) == sources(H100)
