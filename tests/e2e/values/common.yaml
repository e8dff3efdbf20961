controller:
  replicas: 1
health:
  holdDownSeconds: 5
