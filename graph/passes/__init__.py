"""Rewrites of a program that keep its results and its effects."""

from ..ir import Program
from ..verifier import verify
from .common_subexpressions import share_common_subexpressions
from .constant_folding import fold_constants
from .early_commits import start_commits_early
from .gradient_copies import reuse_gradients
from .liveness import forget_frees, free_after_last_use, remove_dead_nodes
from .merge_lookups import merge_gradient_records, merge_lookups

PASSES = (
    forget_frees,
    remove_dead_nodes,
    fold_constants,
    share_common_subexpressions,
    merge_lookups,
    merge_gradient_records,
    reuse_gradients,
    remove_dead_nodes,
    start_commits_early,
    free_after_last_use,
)


def optimize(program: Program) -> Program:
    for rewrite in PASSES:
        program = rewrite(program)
    verify(program)
    return program
