"""Making BatchNorm layers use their running statistics, in models that do not ask for it.

Each layer gets a mark that travels with its parameters. So it is found again in any scan, and a
function that was traced with other marks, or with none, is traced anew.
"""
