import jax

jax.config.update("jax_num_cpu_devices", 8)
# A GPU multiplies float32 in fewer bits by default, which would hide real disagreements.
jax.config.update("jax_default_matmul_precision", "highest")
