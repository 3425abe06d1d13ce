"""What lives as long as the server. ComfyUI may drop a node's output at any time, so nothing is kept there."""

from ..shape_cache.background.builder import Builder
from ..shape_cache.report import Report
from .idle import ComfySchedule
from .jobs import Jobs
from .models import Models
from .node_log import NodeLog

report = Report()
models = Models()
node_log = NodeLog()
schedule = ComfySchedule()
builder = Builder(schedule)
jobs = Jobs(report, node_log, builder)
