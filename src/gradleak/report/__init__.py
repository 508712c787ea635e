"""Findings, reports and their renderers. Nothing here looks at the running job."""
