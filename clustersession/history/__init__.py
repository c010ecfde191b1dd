"""What a session keeps on disk: its folder, its database and its logs."""
