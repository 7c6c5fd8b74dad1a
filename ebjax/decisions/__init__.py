"""What is safe to report and act on, given that the prior was estimated."""
