"""Chooses the template of a matrix product on a GPU."""

from __future__ import annotations

from lazygrad.codegen.gpu import dots, gemm, mma
from lazygrad.codegen.gpu.hopper import gemm as hopper_gemm
from lazygrad.codegen.gpu.hopper import limbs
from lazygrad.codegen.grouped import product_of
from lazygrad.codegen.writer import Writer
from lazygrad.schedule.loop import Loop
from lazygrad.schedule.tuning.tiling import choose_grouped_tiling, choose_tiling, rank_tilings, suits_dots


def write_gemm(b: Writer, loop: Loop) -> None:
    product = product_of(loop, b.target)
    if b.target.emulates_threads:
        return gemm.write_gemm_without_barriers(b, product)
    if product.is_grouped:
        tiling = choose_grouped_tiling(product.loop, (product.a, product.b), product.sizes, b.target)
    elif suits_dots(loop, b.target):
        return dots.write_dots(b, product)
    else:
        tiling = b.choose(loop, choose_tiling(loop, b.target), lambda: rank_tilings(loop, b.target))
    if tiling.template == "limbs":
        return limbs.write_gemm(b, product, tiling)
    if tiling.template == "wgmma":
        return hopper_gemm.write_gemm(b, product, tiling)
    return (mma if tiling.template == "mma" else gemm).write_gemm(b, product, tiling)
