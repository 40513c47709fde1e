"""The HTML report of what an atlas removes."""
