"""What other libraries saved, and upstream's programming interfaces, on this package's parts."""
