"""From a finding to the plan that cures it."""
