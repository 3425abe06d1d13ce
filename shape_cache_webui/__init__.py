"""The adapter for Stable Diffusion WebUI. Only `script` and `options` import it, so a worker can load the rest."""
