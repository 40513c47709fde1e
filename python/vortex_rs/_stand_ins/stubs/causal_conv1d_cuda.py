"""A new process finds this stub on its import path. Importing it gives the stand-in."""

from vortex_rs._stand_ins.install import take_over as _take_over

_take_over(__name__)
