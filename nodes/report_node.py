"""The Report node, which puts the records of a job's runs into ComfyUI's history."""

from __future__ import annotations

import json
from typing import Any

from comfy_api.latest import io

from .server.state import engine

_NO_RUN = "Nothing to report: no Compile node ran before this one, or ComfyUI had the sampler's result in its cache."


class ShapeCacheReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        anything = io.MatchType.Template("source")
        return io.Schema(
            node_id="ShapeCacheReport",
            display_name="Report (Shape Cache)",
            category="Shape Cache",
            description="Puts the record of what ran compiled in this job into its history. "
            "Connect it to a sampler's latent, or to anything that comes later.",
            inputs=[io.MatchType.Input("source", anything, tooltip="A sampler's latent, or anything made from it.")],
            outputs=[
                io.MatchType.Output(anything, "same", display_name="source", tooltip="The input, unchanged."),
                io.String.Output("report", display_name="report", tooltip="The records so far, as a JSON list."),
            ],
            is_output_node=True,
            not_idempotent=True,
        )

    @classmethod
    def execute(cls, source: Any) -> io.NodeOutput:
        records = engine.publish()
        lines = [f"{record['label'] or record['architecture']} · {record['summary']}" for record in records]
        shown = {"shape_cache": records, "text": ["\n".join(lines) or _NO_RUN]}
        return io.NodeOutput(source, json.dumps(records), ui=shown)
