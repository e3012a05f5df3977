"""Tune part of a neural quantum state with NetKet's stochastic reconfiguration.

NetKet is given the trainable half as all its parameters, so the geometric tensor that it inverts
is that of what trains.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk

import unifreeze

SITES, STEPS = 4, 30


class LogAmplitude(nn.Module):
    @nn.compact
    def __call__(self, spins):
        hidden = jnp.tanh(nn.Dense(8, name="body", param_dtype=float)(spins))
        return nn.Dense(1, use_bias=False, name="head", param_dtype=float)(hidden**2)[..., 0]


def main():
    spins, model = nk.hilbert.Spin(0.5, SITES), LogAmplitude()
    ising = nk.operator.Ising(spins, nk.graph.Chain(SITES), h=1.0)
    params = model.init(jax.random.key(0), spins.all_states())["params"]

    trainable, frozen = unifreeze.partition(params, "train head, body.kernel[:, -2:]")
    apply = unifreeze.on_parts(lambda params, x: model.apply({"params": params}, x))
    state = nk.vqs.FullSumState(
        spins,
        apply_fun=lambda variables, x, **_: apply(variables["params"], variables["frozen"], x),
        variables={"params": trainable, "frozen": frozen},
    )
    natural = nk.optimizer.SR(diag_shift=0.01)
    driver = nk.driver.VMC(
        ising, nk.optimizer.Sgd(0.05), variational_state=state, preconditioner=natural
    )

    print(f"parameters  {state.n_parameters}")
    print(f"before      {state.expect(ising).mean:.3f}")
    driver.run(STEPS, show_progress=False)
    print(f"after       {state.expect(ising).mean:.3f}")
    print(f"exact       {nk.exact.full_ed(ising)[0]:.3f}")


if __name__ == "__main__":
    main()
