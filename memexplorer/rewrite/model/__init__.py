"""What a graph needs: its peak, its floor, and the sizes that were not recorded."""
