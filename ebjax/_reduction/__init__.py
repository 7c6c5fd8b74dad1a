"""All that makes many rows few: summaries, cells and samples."""
