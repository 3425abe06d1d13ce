"""Real WebUIs. All files but `servers` run in the WebUI's own Python."""
