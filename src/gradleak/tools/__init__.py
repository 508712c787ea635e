"""The public tools that need no running job."""
