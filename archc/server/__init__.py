"""`archc serve`: a bundle behind OpenAI's HTTP API. It needs the `serve` extra."""
