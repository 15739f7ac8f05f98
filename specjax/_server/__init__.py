"""An OpenAI-compatible endpoint over one `generate_many`. Needs the `serve` extra."""
