FROM python:3.11-slim

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
WORKDIR /muster

# PyPI's torch for Linux brings gigabytes of CUDA, so torch alone comes from an index of its own.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt ./
RUN pip install --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch

ARG EXTRAS=""
COPY setup.cfg docker/requirements.py ./
RUN python requirements.py "$EXTRAS" > requirements.txt \
    && pip install --constraint constraints.txt --requirement requirements.txt

# Installed in place, so that a folder mounted on /muster/configs supplies the configs by name.
COPY . .
RUN pip install --no-deps --editable . \
    && python -m compileall -q . \
    && chmod -R a+rX . \
    && useradd --uid 1000 --create-home muster \
    && install --directory --owner muster --group muster runs

USER muster
EXPOSE 7470
CMD ["muster", "--help"]
