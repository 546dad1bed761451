"""SciPy's Bessel function, differentiated under `vmap` on four devices."""

import jax
import scipy.special

import jdispatch as jd

jax.config.update("jax_num_cpu_devices", 4)

jv = jd.define("special::jv(float order, Float<*b> x) -> Float<*b>", [jd.traits.Elementwise])
jv.register_kernel("cpu")(jd.numpy_kernel(lambda order, x: scipy.special.jv(order, x)))
jv.register_vjp(lambda g, y, order, x: (g * (jv(order - 1, x) - jv(order + 1, x)) / 2,))

mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
with jax.set_mesh(mesh):
    x = jax.device_put(jax.numpy.linspace(0.5, 4, 8), jax.P("data"))
    slopes = jax.jit(jax.vmap(jax.grad(lambda x: jv(0, x))))(x)
print(slopes, slopes.sharding.spec)
