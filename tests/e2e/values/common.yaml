controller:
  replicas: 1
  # Emulated, each renewal is costly, and a busy machine can hold one up for long.
  leaderElection: {leaseDuration: 60s, renewDeadline: 50s, retryPeriod: 10s}
  withdrawAfter: 10m
health:
  holdDownSeconds: 5
