"""The one walker, interpreter and rewriter of jaxprs. Every analysis is a rule that it is given."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.interpreters.partial_eval import dce_jaxpr_consts

# From an equation and what is known of its operands, to the same of its results.
Rule = Callable[[JaxprEqn, list[Any]], Sequence[Any]]

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt igamma
    igamma_grad_a igammac integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg nextafter
    not or polygamma pow reduce_precision regularized_incomplete_beta rem round rsqrt select_n sign sin sinh
    sqrt square stop_gradient sub tan tanh xor zeta
    polynomial shift_left shift_right_arithmetic shift_right_logical acospi asinpi atan2pi atanpi cospi sinpi
    tanpi exp2m1 fma fmuladd log2 log2p1 one_minus_square""".split()  # noqa: SIM905
)
CALLS = frozenset(["checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"])


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def bodies(equation: JaxprEqn) -> list[ClosedJaxpr]:
    """The jaxprs that an equation runs: a callee, a loop's parts, or a conditional's branches."""
    parts = (
        p for value in equation.params.values() for p in (value if isinstance(value, tuple) else [value])
    )
    return [
        part if isinstance(part, ClosedJaxpr) else ClosedJaxpr(part, ()) for part in filter(is_jaxpr, parts)
    ]


def equations(traced: ClosedJaxpr) -> Iterator[JaxprEqn]:
    """Every equation, at any depth."""
    for equation in traced.eqns:
        yield equation
        for body in bodies(equation):
            yield from equations(body)


def largest_array(traced: ClosedJaxpr) -> int:
    """The number of values in the largest array that the function computes."""
    results = (variable.aval for equation in equations(traced) for variable in equation.outvars)
    return max([1, *(math.prod(getattr(aval, "shape", ())) for aval in results)])


def uses(traced: ClosedJaxpr, *primitives: str) -> bool:
    return any(equation.primitive.name in primitives for equation in equations(traced))


def execute(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """The rule that runs an equation as JAX would, with any derivative rule of its own."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def interpret(
    traced: ClosedJaxpr,
    arguments: Sequence[Any],
    rule: Rule = execute,
    constant: Callable[[Any], Any] = lambda value: value,
) -> list[Any]:
    """The outputs, from ``rule`` at each equation. ``constant`` turns a constant into what the rule takes."""
    jaxpr = traced.jaxpr
    known = dict(zip(jaxpr.constvars, map(constant, traced.consts), strict=True))
    known.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [constant(atom.val) if isinstance(atom, Literal) else known[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, rule(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


class Scan(NamedTuple):
    """A scan's body, which maps ``[*fixed, *carry, *step's inputs]`` to ``[*carry, *step's outputs]``."""

    body: ClosedJaxpr
    num_fixed: int
    num_carried: int
    length: int
    reverse: bool

    @classmethod
    def of(cls, equation: JaxprEqn) -> "Scan":
        # JAX's releases record the counts in different ways. A scanned array has one more axis outside.
        (body,) = bodies(equation)
        whole, carried = (
            sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))
            for outer, inner in [(equation.invars, body.jaxpr.invars), (equation.outvars, body.jaxpr.outvars)]
        )
        return cls(body, whole - carried, carried, equation.params["length"], equation.params["reverse"])

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """The fixed operands, the first carry, and those that are scanned over."""
        first, last = self.num_fixed, self.num_fixed + self.num_carried
        return list(operands[:first]), list(operands[first:last]), list(operands[last:])


def interpret_inside(
    equation: JaxprEqn, operands: Sequence[Any], run: Callable[..., list[Any]], per_step: Any = None
) -> list[Any] | None:
    """A call, scan or conditional, with ``run(body, operands, per_step)`` in place of each body.

    None for any other equation. A scan hands each step its own slice of ``per_step``. Operands may be pytrees
    of arrays; the first leaf of a conditional's first one picks the branch.
    """
    name = equation.primitive.name
    if name in CALLS:
        return run(bodies(equation)[0], list(operands), per_step)
    if name == "cond":
        branches = [lambda body=body: run(body, list(operands[1:]), per_step) for body in bodies(equation)]
        return jax.lax.switch(jax.tree.leaves(operands[0])[0], branches)
    if name != "scan":
        return None
    scan = Scan.of(equation)
    fixed, start, scanned = scan.split(operands)

    def step(carry: list[Any], inputs: tuple[list[Any], Any]) -> tuple[list[Any], list[Any]]:
        results = run(scan.body, [*fixed, *carry, *inputs[0]], inputs[1])
        return results[: scan.num_carried], results[scan.num_carried :]

    last, stacked = jax.lax.scan(step, start, (scanned, per_step), scan.length, scan.reverse)
    return [*last, *stacked]


def pruned(traced: ClosedJaxpr) -> ClosedJaxpr:
    """Without the equations and constants that no output needs. The inputs stay."""
    jaxpr = traced.jaxpr
    keep = [False] * len(jaxpr.constvars) + [True] * len(jaxpr.invars)
    live, used, _ = dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.outvars), instantiate=keep)
    return ClosedJaxpr(live, list(itertools.compress(traced.consts, used)))


def used_inputs(traced: ClosedJaxpr) -> list[bool]:
    """For each input, whether some output needs it."""
    return dce_jaxpr_consts(traced.jaxpr, [True] * len(traced.jaxpr.outvars))[2]


def rewrite(
    value: Any,
    replacement: Callable[[JaxprEqn], Callable[..., Any] | None] = lambda equation: None,
    constant: Callable[[Any], Any] = lambda value: value,
) -> Any:
    """A jaxpr in which, at any depth, each equation with a ``replacement`` calls that function instead.

    ``constant`` gives the new value of each constant.
    """
    if type(value) is tuple:
        parts = tuple(rewrite(part, replacement, constant) for part in value)
        return value if all(map(operator.is_, parts, value)) else parts
    if not is_jaxpr(value):
        return value
    jaxpr, rewritten = value if isinstance(value, Jaxpr) else value.jaxpr, []
    for equation in jaxpr.eqns:
        if function := replacement(equation):
            call = jax.make_jaxpr(jax.jit(function))(*(atom.aval for atom in equation.invars)).eqns[0]
            equation = equation.replace(primitive=call.primitive, params=call.params)
        else:
            params = {key: rewrite(param, replacement, constant) for key, param in equation.params.items()}
            if any(params[key] is not param for key, param in equation.params.items()):
                equation = equation.replace(params=params)
        rewritten.append(equation)
    consts = getattr(value, "consts", ())
    new = list(map(constant, consts))
    if all(map(operator.is_, [*rewritten, *new], [*jaxpr.eqns, *consts])):
        return value
    jaxpr = jaxpr.replace(eqns=rewritten)
    return ClosedJaxpr(jaxpr, new) if isinstance(value, ClosedJaxpr) else jaxpr
