"""What lives as long as the server. ComfyUI may drop a node's output at any time, so nothing is kept there."""

from ..shape_cache.report import Report
from .jobs import Jobs
from .models import Models

report = Report()
models = Models()
jobs = Jobs(report)
