"""The parts of blocks: attention, MLPs, experts and their routers."""
