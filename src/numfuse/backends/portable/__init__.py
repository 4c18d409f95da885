"""What the back ends that compile StableHLO share."""
