"""The names under which this driver publishes devices."""

DEVICE_CLASSES = {"gpu.nvidia.com": "gpu", "mig.nvidia.com": "mig"}  # to the attribute `type`

# Only shared devices have these.
SHARE_ATTRIBUTES = ("replicas", "sharingPolicy", "deviceClassName")
VERSION_ATTRIBUTES = ("cudaComputeCapability", "cudaDriverVersion", "driverVersion")
ATTRIBUTES = (
    *("type", "uuid", "parentUUID", "profile", "productName", "brand", "architecture"),
    *("addressingMode", "nvlinkGroup", "sharingStrategy"),
    *VERSION_ATTRIBUTES,
    *SHARE_ATTRIBUTES,
)
CHOICES = {
    # A policy's own class takes a device out of the usual two by changing its type.
    "type": ("gpu", "mig", "shared-gpu", "shared-mig"),
    "sharingStrategy": ("None", "MPS", "TimeSlicing"),
}

SHARE_CAPACITIES = ("memory", "compute", "clients")
CAPACITIES = (
    *SHARE_CAPACITIES,
    *("multiprocessors", "copyEngines", "decoders", "encoders", "jpegEngines", "ofaEngines"),
    *(f"memorySlice{index}" for index in range(8)),
)
