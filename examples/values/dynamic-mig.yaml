# Carve MIG devices on demand. The cluster needs the feature gate DRAPartitionableDevices.
featureGates:
  DynamicMIG: true
