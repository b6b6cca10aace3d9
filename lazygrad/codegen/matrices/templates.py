"""The template of each routine for matrices, which is the same for every target."""

from __future__ import annotations

from collections.abc import Callable

from lazygrad.codegen.matrices import elimination, reflections, schur, spectra, tiny
from lazygrad.codegen.writer import Writer
from lazygrad.graph.routines.base import Routine
from lazygrad.graph.routines.elimination import Cholesky, Elimination, RowOrder, Substitution, TinySystem
from lazygrad.graph.routines.reflections import Bidiagonalization, Triangularization, Tridiagonalization
from lazygrad.graph.routines.schur import Balancing, Hessenberg, Schur, SchurVectors
from lazygrad.graph.routines.spectra import Bisection, Diagonalization
from lazygrad.schedule.loop import Loop

WRITERS: dict[type[Routine], Callable[[Writer, Loop], None]] = {
    Substitution: elimination.write_substitution,
    Cholesky: elimination.write_cholesky,
    Elimination: elimination.write_lu,
    RowOrder: elimination.write_row_order,
    TinySystem: tiny.write_system,
    Triangularization: reflections.write_triangularization,
    Tridiagonalization: reflections.write_tridiagonalization,
    Bidiagonalization: reflections.write_bidiagonalization,
    Bisection: spectra.write_bisection,
    Diagonalization: spectra.write_diagonalization,
    Balancing: schur.write_balancing,
    Hessenberg: schur.write_hessenberg,
    Schur: schur.write_schur,
    SchurVectors: schur.write_schur_vectors,
}
