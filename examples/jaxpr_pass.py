"""A jaxpr pass that knows no operator by name, only a trait and an interface of its own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

import jdispatch as jd


@dataclasses.dataclass(frozen=True)
class Idempotent(jd.traits.Trait):
    """f(f(x)) is f(x)."""

    def verify_schema(self, schema):
        if len(schema.arguments) != 1 or len(schema.returns) != 1:
            raise jd.RegistrationError(f"{schema.name}: Idempotent needs one argument and result")

    def check(self, op, args, kwargs):
        np.testing.assert_allclose(op(op(*args)), op(*args), rtol=1e-6)


class Undoes:
    """An interface. Its implementation is the operator whose effect this one reverses."""


@jd.op("passes::unit(Float<*b n> x) -> Float<*b n>", traits=[Idempotent])
def unit(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


@jd.op("passes::differences(Float<n> x) -> Float<n>")
def differences(x):
    return jnp.diff(x, prepend=0)


@jd.op("passes::running_sum(Float<n> x) -> Float<n>")
def running_sum(x):
    return jnp.cumsum(x)


running_sum.register_interface(Undoes, differences)


def shortcut(eqn, producers):
    """A variable that already holds the result of `eqn`, if there is one."""
    op = jd.operator_of(eqn.primitive)
    if op is None or not eqn.invars or isinstance(eqn.invars[0], Literal):
        return None
    before = producers.get(eqn.invars[0])
    previous = jd.operator_of(before.primitive) if before else None
    if previous is op and op.info.has_trait(Idempotent):
        return eqn.invars[0]
    if previous is not None and op.info.get_interface(Undoes) is previous:
        return before.invars[0]
    return None


def simplified(fn):
    """`fn`, less the calls that change nothing. `jit` then drops what has become unused."""

    def run(*args):
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        same, producers, eqns = {}, {}, []

        def renamed(variables):
            return [v if isinstance(v, Literal) else same.get(v, v) for v in variables]

        for eqn in closed.jaxpr.eqns:
            eqn = eqn.replace(invars=renamed(eqn.invars))
            if (known := shortcut(eqn, producers)) is not None:
                same[eqn.outvars[0]] = known
            else:
                eqns.append(eqn)
                producers.update(dict.fromkeys(eqn.outvars, eqn))
        jaxpr = closed.jaxpr.replace(eqns=eqns, outvars=renamed(closed.jaxpr.outvars))
        results = jax.core.eval_jaxpr(jaxpr, closed.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return jax.jit(run)


def model(x):
    return unit(running_sum(differences(unit(x))))


if __name__ == "__main__":
    x = jnp.array([3.0, 4.0, 12.0])
    jd.opcheck(unit, (x,))  # The pass relies on the trait, so make sure that it is true.
    print(jd.explain(model, x))
    print(report := jd.explain(simplified(model), x))
    assert [(call.op, call.count) for call in report.calls] == [("passes::unit", 1)]
    np.testing.assert_allclose(simplified(model)(x), model(x), rtol=1e-5)
