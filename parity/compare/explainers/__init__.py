"""What adds to a finding, once a check has made it. Nothing here can make or unmake a difference."""
