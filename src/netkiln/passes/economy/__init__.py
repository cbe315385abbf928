"""Rewrites that give the same outputs for less work, at the price of some of the values between layers."""

import onnx_ir as ir

from netkiln.passes.economy.activations import activate_before_views
from netkiln.passes.economy.products import merge_products
from netkiln.passes.economy.resizes import convolve_before_enlarging
from netkiln.passes.economy.rows import compute_selected_rows
from netkiln.passes.editor import remove_dead


def economize(graph: ir.Graph) -> None:
    """For a simplified graph, which stays standard ONNX. Layers keep their names; changed values lose theirs."""
    for rewrite in (compute_selected_rows, convolve_before_enlarging, merge_products, activate_before_views):
        rewrite(graph)
        remove_dead(graph)
