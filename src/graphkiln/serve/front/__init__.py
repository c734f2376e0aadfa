"""What every protocol needs: listeners, bodies, JSON and statistics."""
