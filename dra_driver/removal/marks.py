"""How the driver's objects are recognised once whatever made them is gone."""

# On everything in the chart, and on the ResourceSlices and the Lease that the controller writes.
PART_OF_LABEL = "app.kubernetes.io/part-of"
PART_OF = "gpu-dra-driver"

CONTROLLER_COMPONENT = "controller"
LEASE_NAME = "gpu-dra-controller"
