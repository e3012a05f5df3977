"""Taking regions out of arrays and putting them back, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from unifreeze.regions.region import Region

SHAPE = (24, 8)
ARRAY = np.arange(24 * 8, dtype=np.float32).reshape(SHAPE)
REGIONS = {
    "rows": Region.along(SHAPE, 0, ((21, 24),)),
    "columns": Region.along(SHAPE, 1, ((0, 1), (3, 5))),
    "strided": Region.along(SHAPE, 0, tuple((i, i + 1) for i in range(0, 22, 2))),
    "L": Region(SHAPE, ((((0, 3),), ((0, 8),)), (((3, 24),), ((1, 2),)))),
}


def elements(region):
    """The flat positions of the region's elements, in the order in which they join."""
    flat = np.arange(ARRAY.size).reshape(SHAPE)
    boxes = [[[i for run in runs for i in range(*run)] for runs in box] for box in region.boxes]
    return np.concatenate([flat[np.ix_(*box)].ravel() for box in boxes])


@pytest.mark.parametrize("spec", [P(), P("x"), P(None, "x")], ids=str)
@pytest.mark.parametrize("name", REGIONS)
def test_take_put_and_add_with_the_sharding_in_the_type(name, spec):
    region = REGIONS[name]
    devices = jax.devices()[:4]
    mesh = jax.make_mesh((len(devices),), ("x",), (AxisType.Explicit,), devices=devices)
    array = jax.device_put(ARRAY, NamedSharding(mesh, spec))

    @jax.jit
    def all_three(array):
        taken = region.take(array)
        return taken, region.put(array, -taken), region.add(array, taken)

    taken, put, added = all_three(array)
    inside = np.isin(ARRAY, elements(region))
    np.testing.assert_array_equal(taken, elements(region).reshape(region.joined_shape))
    np.testing.assert_array_equal(put, np.where(inside, -ARRAY, ARRAY))
    np.testing.assert_array_equal(added, np.where(inside, 2 * ARRAY, ARRAY))
    assert jax.typeof(put) == jax.typeof(added) == jax.typeof(array)


@pytest.mark.parametrize("runs", [((4000, 4016),), ((3, 4), (4000, 4016))])
def test_an_update_of_a_few_rows_is_applied_in_place(runs):
    table = jnp.ones((4016, 64))
    region = Region.along(table.shape, 0, runs)

    def step(table):
        return optax.apply_updates(table, region.add(jnp.zeros_like(table), region.take(table)))

    memory = jax.jit(step, donate_argnums=0).lower(table).compile().memory_analysis()
    assert memory.temp_size_in_bytes < table.nbytes / 10
