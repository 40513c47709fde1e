"""The HTML report of what an atlas removes. Other packages use only the names below.

Importing this does not import matplotlib, which is an optional dependency.
"""

from vortex_rs._report.run import check_report_path, report, report_on_arrays

# The public module, by which pickles name it.
report.__module__ = "vortex_rs.shards"

__all__ = ["check_report_path", "report", "report_on_arrays"]
