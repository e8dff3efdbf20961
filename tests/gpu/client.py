"""A CUDA program, with only libcuda. It is run by path, in a pod that has no other file of ours.

It tries each size in MiB on its command line, prints one JSON line, and keeps its context until
its stdin closes.
"""

import ctypes
import json
import os
import sys

MULTIPROCESSOR_COUNT = 16


class CudaError(Exception):
    pass


class Cuda:
    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")

    def attempt(self, function, *arguments):
        """The name of the result, such as CUDA_SUCCESS."""
        code = getattr(self.library, function)(*arguments)
        name = ctypes.c_char_p()
        self.library.cuGetErrorName(code, ctypes.byref(name))
        return name.value.decode() if name.value else f"CUDA error {code}"

    def call(self, function, *arguments):
        if (result := self.attempt(function, *arguments)) != "CUDA_SUCCESS":
            raise CudaError(f"{function} gave {result}")


def use_gpu(sizes_mib, report):
    cuda = Cuda()
    device, count, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    cuda.call("cuInit", 0)
    cuda.call("cuDeviceGet", ctypes.byref(device), 0)
    cuda.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    cuda.call("cuCtxSetCurrent", context)
    cuda.call("cuDeviceGetAttribute", ctypes.byref(count), MULTIPROCESSOR_COUNT, device)
    report["multiprocessors"] = count.value
    for mib in sizes_mib:
        memory, size = ctypes.c_uint64(), ctypes.c_size_t(mib << 20)
        result = cuda.attempt("cuMemAlloc_v2", ctypes.byref(memory), size)
        report["allocations"].append(result)
        if result == "CUDA_SUCCESS":
            byte = ctypes.c_ubyte()
            cuda.call("cuMemsetD8_v2", memory, ctypes.c_ubyte(42), size)
            cuda.call("cuMemcpyDtoH_v2", ctypes.byref(byte), memory, ctypes.c_size_t(1))
            if byte.value != 42:
                raise CudaError(f"wrote 42 to the GPU, and read {byte.value}")
            cuda.call("cuMemFree_v2", memory)


def main():
    report = {"error": None, "allocations": [], "inner_pid": os.getpid(), "uid": os.getuid()}
    try:
        use_gpu([int(argument) for argument in sys.argv[1:]], report)
    except (CudaError, OSError) as error:
        report["error"] = str(error)
    print(json.dumps(report), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
