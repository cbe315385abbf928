"""Writes the chosen grids and the fitted weights into a graph, as QuantizeLinear and DequantizeLinear.

Activations have one scale each, as every runtime expects. Where channels have ranges of their own, the tensor holds
its true value over a gain per channel, and the weights on both sides make up for it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln.compress.int8.channels import free_gates
from netkiln.compress.int8.fitting import Fitted, channel_steps, shares_units
from netkiln.compress.int8.ranges import Encoding
from netkiln.compress.int8.units import Unit, bias_slot, gate_of, is_norm
from netkiln.model.graph import Array, attribute, constant_of, name_of, shape_of
from netkiln.ops.weights import from_rows, outputs_first
from netkiln.passes.editor import Editor, remove_dead, values_of
from netkiln.passes.integer.attention import PROBABILITIES
from netkiln.passes.integer.epilogues import clip_bounds
from netkiln.passes.integer.true_units import GAIN, Meaning, record_meaning

# These work on stored values as they are. The others need true ones.
_LINEAR = ("product", "arithmetic", "mover")


def emit(
    graph: ir.Graph, units: Sequence[Unit], encodings: Mapping[ir.Value, Encoding], fitted: Mapping[Unit, Fitted]
) -> ir.Graph:
    """A quantized copy of the graph. Layers are found by name, so it may be that of the units at another size."""
    writer = _Writer(graph.clone(), encodings)
    makers = {value: unit for unit in units for value in unit.outputs}
    readers: dict[ir.Value, list[Unit]] = {}
    for unit in units:
        for value in unit.inputs:
            readers.setdefault(value, []).append(unit)
        if unit in fitted:
            writer.write_weights(unit, fitted[unit])
        if unit.kind in ("product", "arithmetic") and not unit.gives_floats:
            writer.scale_clips(unit)
        if unit.kind == "attention":
            writer.quantize_probabilities(unit)
    gates = free_gates(units)
    for value in encodings:
        writer.quantize(value, makers.get(value), readers.get(value, []), is_free_gate=value in gates)
    for unit in units:
        if unit.kind in _LINEAR:
            writer.rename_scaled(unit)
    writer.graph.sort()
    remove_dead(writer.graph)
    return writer.graph


def _has_gain(encoding: Encoding) -> bool:
    return bool((encoding.gain != 1).any())


class _Writer(Editor):
    """Takes the nodes and values of the original graph, and edits their copies."""

    def __init__(self, graph: ir.Graph, encodings: Mapping[ir.Value, Encoding]) -> None:
        super().__init__(graph)
        self._encodings = encodings
        self._nodes = {node.name: node for node in graph}
        self._values = {value.name: value for value in values_of(graph)}

    def write_weights(self, unit: Unit, fitted: Fitted) -> None:
        node, (source,), (output,), slot = unit.head, unit.inputs, unit.outputs, bias_slot(unit.head)
        assert slot is not None
        input_scale = np.float32(self._encodings[source].scale)
        gains = 1 if unit.gives_floats else channel_steps(node, output, self._encodings[output].gain)
        scales = (fitted.units / gains / input_scale).astype(np.float32)
        axis, own = int(not outputs_first(node)), scales
        if shares_units(node):
            own = scales[: shape_of(node.inputs[1])[1]]
        elif node.op_type == "ConvTranspose" and attribute(node, "group", 1) > 1:
            axis, own = 0, np.repeat(scales, shape_of(node.inputs[1])[0] // len(scales))
        weights = self._dequantized(f"{node.name}.weight", from_rows(node, fitted.rows), own, axis)
        self._nodes[node.name].replace_input_with(1, weights)
        bias = self._dequantized(f"{node.name}.bias", fitted.bias, scales * input_scale, 0)
        self._nodes[slot[0].name].replace_input_with(slot[1], bias)

    def scale_clips(self, unit: Unit) -> None:
        encoding = self._encodings[unit.outputs[0]]
        for node in unit.nodes:
            bounds = clip_bounds(node)
            if node.op_type != "Clip" or bounds is None or not _has_gain(encoding):
                continue
            low, high = (bound / float(encoding.gain.flat[0]) for bound in bounds)
            if encoding.gain.size > 1:
                # No channel's range reaches past the upper bound, so saturation stands for it.
                low, high = 0.0 if low == 0 else -math.inf, math.inf
            limit = np.finfo(np.float32).max
            for index, (role, bound) in enumerate({"low": low, "high": high}.items(), start=1):
                self.set_input(self._nodes[node.name], index, role, np.array(np.clip(bound, -limit, limit), "f4"))

    def quantize(self, original: ir.Value, maker: Unit | None, readers: Sequence[Unit], *, is_free_gate: bool) -> None:
        encoding, value, name = self._encodings[original], self._values[original.name], name_of(original)
        is_float = maker is None or maker.kind == "float" or maker.gives_floats
        if maker and maker.kind == "mover" and not value.is_graph_output() and all(r.kind == "mover" for r in readers):
            return
        grid, stored_scale = encoding.grid, np.array(encoding.scale)
        if maker and maker.kind in _LINEAR and not is_float:
            source, scale = value, stored_scale
        elif grid.scale.size == 1:
            source, scale = value, grid.scale
        elif all(reader.kind != "float" for reader in readers) and self._divide_norm(value, encoding.gain):
            source, scale = value, stored_scale
        else:
            source, scale = (
                self._add("Mul", [value, (1 / encoding.gain).astype("f4")], f"{name}.equalised"),
                stored_scale,
            )
        integers = self._border("QuantizeLinear", source, scale, encoding, f"{name}.quantized")
        node = integers.producer()
        assert node is not None
        record_meaning(node, Meaning.of(name, grid.scale, encoding.method))

        stored = true = self._border("DequantizeLinear", integers, stored_scale, encoding, f"{name}.dequantized")
        if _has_gain(encoding) and grid.scale.size == 1:
            true = self._border("DequantizeLinear", integers, grid.scale, encoding, f"{name}.true")
        elif _has_gain(encoding):
            true = self._add("Mul", [stored, encoding.gain.astype("f4")], f"{name}.true")
        for reader in readers:
            if is_float and reader.kind == "float":
                continue
            view = stored if reader.kind in _LINEAR and (is_free_gate or gate_of(reader) is not original) else true
            for layer in (self._nodes[layer.name] for layer in reader.nodes):
                for index in [index for index, operand in enumerate(layer.inputs) if operand is value]:
                    layer.replace_input_with(index, view)
        if value.is_graph_output() and not is_float:
            result = self._border("DequantizeLinear", integers, grid.scale, encoding, f"{name}.output")
            for index in [index for index, output in enumerate(self.graph.outputs) if output is value]:
                self.graph.outputs[index] = result
            value.name, result.name = self.fresh(f"{name}.float"), name

    def quantize_probabilities(self, unit: Unit) -> None:
        product = self._nodes[unit.nodes[-1].name]
        assert product.inputs[0] is not None
        value, name, encoding = product.inputs[0], name_of(product.inputs[0]), Encoding(PROBABILITIES, 0, "function")
        integers = self._border("QuantizeLinear", value, PROBABILITIES.scale, encoding, f"{name}.quantized")
        real = self._border("DequantizeLinear", integers, PROBABILITIES.scale, encoding, f"{name}.dequantized")
        product.replace_input_with(0, real)

    def _divide_norm(self, value: ir.Value, gains: Array) -> bool:
        """If a norm gives the value, folds the gains into its scale and bias."""
        node = value.producer()
        if node is None or not is_norm(node) or value is not node.outputs[0] or value.is_graph_output():
            return False
        rows = [constant_of(operand) for operand in node.inputs[1:] if operand is not None]
        if any(row is None or row.shape[-1:] != (gains.size,) for row in rows):
            return False
        for index, (role, row) in enumerate(zip(("scale", "bias"), rows, strict=False), start=1):
            self.set_input(node, index, role, (np.asarray(row) / gains.ravel()).astype(np.float32))
        value.name = self.fresh(f"{value.name}.equalised")
        return True

    def rename_scaled(self, unit: Unit) -> None:
        """A tensor that keeps its name keeps its meaning."""
        if any(_has_gain(self._encodings[value]) for value in unit.outputs if value in self._encodings):
            for value in (value for node in unit.nodes for value in self._nodes[node.name].outputs):
                if value.name and value.dtype == ir.DataType.FLOAT:
                    value.name = self.fresh(f"{value.name}.equalised")

    def _dequantized(self, name: str, integers: Array, scales: Array, axis: int) -> ir.Value:
        stored = self.constant(f"{name}.integers", integers)
        zeros = np.zeros(scales.shape, integers.dtype)
        return self._add("DequantizeLinear", [stored, scales, zeros], f"{name}.dequantized", axis=axis)

    def _border(self, op_type: str, value: ir.Value, scale: Array, encoding: Encoding, name: str) -> ir.Value:
        shape, axis = ((), None) if scale.size == 1 else ((-1,), int(np.argmax(scale.shape)))
        scale = scale.astype(np.float32).reshape(shape)
        zero = np.full(scale.shape, encoding.grid.zero, encoding.grid.dtype)
        result = self._add(op_type, [value, scale, zero], name, **({} if axis is None else {"axis": axis}))
        if op_type == "QuantizeLinear":
            result.dtype = ir.DataType.from_numpy(zero.dtype)
        return result

    def _add(self, op_type: str, operands: Sequence[ir.Value | Array], name: str, **attributes: Any) -> ir.Value:
        roles = ("x", "factors" if op_type == "Mul" else "scale", "zero")
        inputs = [
            operand if isinstance(operand, ir.Value) else self.constant(f"{name}.{role}", np.asarray(operand))
            for role, operand in zip(roles, operands, strict=False)
        ]
        node = self.node(op_type, inputs, name, **attributes)
        node.outputs[0].dtype, node.outputs[0].shape = ir.DataType.FLOAT, inputs[0].shape
        if op_type == "Mul":
            node.metadata_props[GAIN] = "1"
        self.graph.append(node)
        return node.outputs[0]
