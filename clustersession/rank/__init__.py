"""What runs inside a rank: its entry point, and its ways to reach the agent."""
