"""What lives as long as the server. ComfyUI may drop a node's output at any time, so nothing is kept there."""

from .idle import ComfySchedule
from .prompts import Prompts

schedule = ComfySchedule()
engine = Prompts(schedule)
