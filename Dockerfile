# One image for the kubelet plugin, the controller, the MPS supervisor and gpu-dra.
#
# The base needs Python 3.11 or later with pip and venv, and glibc: NVIDIA's programs and libraries
# come from the node's driver root, and run on this image's loader. Every dependency has wheels for
# amd64 and arm64, so neither needs a compiler.
ARG BASE_IMAGE=docker.io/library/python:3.13-slim

FROM ${BASE_IMAGE} AS dependencies
ARG PIP_INDEX_URL
COPY requirements/runtime.txt /opt/gpu-dra/requirements.txt
# The containers' roots are read-only, so Python would compile at each start whatever has no
# bytecode here. That includes the standard library, whose bytecode the slim images leave out.
RUN python3 -m venv --without-pip /opt/gpu-dra \
 && python3 -m pip --python /opt/gpu-dra/bin/python install --no-cache-dir --no-compile \
      --only-binary :all: --require-hashes --requirement /opt/gpu-dra/requirements.txt \
 && python3 -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/gpu-dra/lib \
 && python3 -m compileall -q -j 0 -x '/(tests?|site-packages)/' \
      "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
ENV PATH=/opt/gpu-dra/bin:$PATH PYTHONUNBUFFERED=1
CMD ["gpu-dra", "--help"]

FROM ${BASE_IMAGE} AS build-tools
ARG PIP_INDEX_URL
COPY requirements/rig.txt /opt/build/rig.txt
RUN python3 -m venv --without-pip /opt/build \
 && grep -o '^[^ #]*==[^ ]*' /opt/build/rig.txt > /opt/build/constraints.txt \
 && python3 -m pip --python /opt/build/bin/python install --no-cache-dir \
      --constraint /opt/build/constraints.txt hatchling

# Our own code alone, at the place it will have in the image, so that a change to it is one small
# layer for the nodes to pull.
FROM build-tools AS package
COPY . /source
RUN cd /source \
 && /opt/build/bin/hatchling build --target wheel \
 && python3 -m venv --without-pip /opt/gpu-dra \
 && python3 -m pip --python /opt/gpu-dra/bin/python install --no-cache-dir --no-compile \
      --no-index --no-deps dist/*.whl \
 && python3 -m compileall -q --invalidation-mode unchecked-hash /opt/gpu-dra/lib

FROM dependencies
COPY --from=package /opt/gpu-dra /opt/gpu-dra
