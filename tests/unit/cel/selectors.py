"""Selectors, and what each gives on a whole A100. The real scheduler is held to the same table."""

ERROR = "error"

_A = "device.attributes['gpu.nvidia.com']"
_MEMORY = "device.capacity['gpu.nvidia.com'].memory"
_NUMA = "device.attributes['resource.kubernetes.io'].numaNode"

SELECTORS = [
    (f"device.driver == 'gpu.nvidia.com' && {_A}.type == \"gpu\"", True),
    (f"{_A}['productName'] == 'NVIDIA A100-SXM4-40GB'", True),
    (f"{_A}.productName == 'NVIDIA\\x20A100\\055SXM4\\u002d40GB'", True),
    (f"{_A}.productName.lowerAscii().matches(r'^.*a100\\b')", True),
    (f"{_A}.productName.matches('^A100')", False),
    (f"{_A}.productName.startsWith('NVIDIA') && !{_A}.productName.endsWith('80GB')", True),
    (f"{_A}.productName.split(' ')[0] == 'NVIDIA'", True),
    (f"{_A}.productName.indexOf('-') == 11", True),
    (f"{_A}.productName.split(' ')[2] == ''", ERROR),
    (f"{_A}.architecture in ['Hopper', 'Blackwell']", False),
    (f"{_A}.architecture < 'B' && size({_A}.brand) == 6", True),
    (f"['H100', 'A100'].exists(name, {_A}.productName.contains(name))", True),
    (f"['H100', 'A100'].all(name, {_A}.productName.contains(name))", False),
    (f"['NVIDIA', 'A100'].exists_one(name, {_A}.productName.contains(name))", False),
    (f"cel.bind(gpu, {_A}, gpu.brand == 'Tesla' ? false : gpu.type != 'mig')", True),
    # What a device lacks
    (f"{_A}.profile == '1g.5gb'", ERROR),
    (f"!({_A}.profile == '1g.5gb')", ERROR),
    (f"{_A}.profile == '1g.5gb' && false", False),
    (f"{_A}.profile == '1g.5gb' || true", True),
    (f"{_A}.profile == '1g.5gb' || false", ERROR),
    (f"has({_A}.profile) && {_A}.profile == '1g.5gb'", False),
    (f"{_A}.?profile.orValue('none') == 'none'", True),
    (f"{_A}.?brand.hasValue() && !{_A}[?'profile'].hasValue()", True),
    (f"'brand' in {_A} && !('profile' in {_A})", True),
    ("has(device.attributes['example.com'].type)", False),
    ("device.attributes['example.com'].type == 'gpu'", ERROR),
    # Quantities, versions and numbers
    (f"{_MEMORY}.compareTo(quantity('40Gi')) >= 0", True),
    (f"{_MEMORY}.isGreaterThan(quantity('40Gi'))", False),
    (f"{_MEMORY}.isGreaterThan(quantity('42G')) && {_MEMORY} == quantity('40960Mi')", True),
    (f"{_MEMORY}.sub(quantity('1Gi')).asInteger() / 1024 / 1024 == 0x9C00", True),
    (f"{_MEMORY}.isLessThan(quantity('40GB'))", ERROR),
    (f"{_A}.cudaComputeCapability.isGreaterThan(semver('7.5.0'))", True),
    (f"{_A}.cudaComputeCapability.isLessThan(semver('10.0.0'))", True),
    (f"{_A}.cudaComputeCapability.isGreaterThan(semver('8.0.0-rc.1'))", True),
    (f"{_A}.cudaComputeCapability == semver('8.0.0') && {_A}.driverVersion.major() == 550", True),
    (f"{_A}.cudaComputeCapability.compareTo(semver('8.0')) == 0", ERROR),
    (f"{_A}.cudaComputeCapability == '8.0.0'", ERROR),
    (f"{_A}.cudaComputeCapability != '8.0.0'", True),
    (f"'8.0.0' == {_A}.cudaComputeCapability", False),
    (f"{_A}.cudaComputeCapability >= 8.0", ERROR),
    (f"{_A}.cudaComputeCapability.startsWith('8')", ERROR),
    (f"{_NUMA} == 1 && {_NUMA} > 0.5 && {_NUMA} in [1, 2]", True),
    (f"{_NUMA} == '1'", False),
    (f"{_NUMA} == true", False),
    (f"{_NUMA} > '0'", ERROR),
    (f"-7 / ({_NUMA} + 1) == -3 && -7 % ({_NUMA} + 1) == -1", True),
    (f"1 / ({_NUMA} - 1) == 0", ERROR),
    (f"{_A}.type", ERROR),
]
