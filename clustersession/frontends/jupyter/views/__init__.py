"""What the panel and the dashboard are told and can ask, over a WebSocket or through a kernel."""
