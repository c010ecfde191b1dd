"""The data that every process shares: specs, orders, statuses, snapshots and errors."""
