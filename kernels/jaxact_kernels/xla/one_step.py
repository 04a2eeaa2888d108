"""An elementwise formula as a single operation, whose intermediates XLA cannot store.

XLA's GPU compiler writes a condition that has several readers to memory, and reads it back for
each (JAX 0.10.2 to 0.12.2). Exact formulas are full of those. A `stablehlo.map` hides them, and
still fuses with its neighbours.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir
from jax.interpreters.partial_eval import dce_jaxpr

from jaxact_kernels.maths.operands import Tile

_map_p = Primitive("jaxact_map")


def in_one_step(formula: Callable[[Tile], Tile], tile: Tile) -> Tile:
    """`formula(tile)`. This is for lowering rules: it has no derivative, and no vmap."""
    scalars = {name: jax.ShapeDtypeStruct((), value.dtype) for name, value in tile.items()}
    traced, types = jax.make_jaxpr(formula, return_shape=True)(scalars)
    assert not traced.consts

    def result(name: str) -> Array:
        # Left to itself, XLA would fetch operands that this result does not need.
        jaxpr, needs = dce_jaxpr(traced.jaxpr, [each == name for each in sorted(types)])
        arrays = list(itertools.compress(jax.tree.leaves(tile), needs))
        if not (arrays and jaxpr.eqns):
            return jax.core.eval_jaxpr(jaxpr, (), *arrays)[0]
        return _map_p.bind(*jnp.broadcast_arrays(*arrays), jaxpr=jaxpr)

    return {name: result(name) for name in types}


def _result_type(first: ShapedArray, *_: ShapedArray, jaxpr: Any) -> ShapedArray:
    return first.update(dtype=jaxpr.outvars[0].aval.dtype, weak_type=False)


def _lower(ctx: mlir.LoweringRuleContext, *arrays: Any, jaxpr: Any) -> Any:
    result: Any = ctx.avals_out[0]
    as_ir = functools.partial(mlir.aval_to_ir_type, ctx.module_context)
    operation = stablehlo.MapOp(as_ir(result), arrays, list(range(result.ndim)))
    # Shardy has no rule of its own for a map, and would gather the operands.
    alike = sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([i]) for i in range(result.ndim)])
    operation.attributes["sdy.sharding_rule"] = sdy.OpShardingRuleAttr.get(
        list(result.shape), [alike] * len(arrays), [alike]
    )
    inputs, outputs = ([each.aval for each in side] for side in (jaxpr.invars, jaxpr.outvars))
    body = operation.computation.blocks.append(*map(as_ir, inputs))
    with ir.InsertionPoint(body):
        formula = mlir.lower_fun(functools.partial(jax.core.eval_jaxpr, jaxpr, ()))
        stablehlo.return_(formula(ctx.replace(avals_in=inputs, avals_out=outputs), *body.arguments))
    return operation.results


_map_p.def_abstract_eval(_result_type)
mlir.register_lowering(_map_p, _lower)
