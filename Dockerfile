# `--target sidecar` builds the image for agents' pods. The default target has every part, the sidecar included.
ARG BASE=python:3.14-slim-bookworm

# Packages have layers of their own, which both images share, and which a change of the source does not rebuild.
FROM ${BASE} AS sidecar-packages
# nft loads the capture rules.
RUN command -v nft || { apt-get update && apt-get install -y --no-install-recommends nftables && rm -r /var/lib/apt/lists; }
COPY requirements/sidecar.txt /tmp/
RUN python3 -m venv /opt/outgate \
 && /opt/outgate/bin/pip install --quiet --no-cache-dir --disable-pip-version-check --require-hashes -r /tmp/sidecar.txt \
 && /opt/outgate/bin/pip uninstall --quiet --yes pip \
 && rm /tmp/sidecar.txt \
 && printf '#!/opt/outgate/bin/python3 -I\nfrom outgate_cli.main import main\nmain()\n' >/usr/local/bin/outgate \
 && chmod +x /usr/local/bin/outgate \
 && echo /opt/outgate/src >"$(echo /opt/outgate/lib/python3*/site-packages)/outgate.pth"
ENTRYPOINT ["outgate"]

FROM sidecar-packages AS sidecar
COPY core/outgate/ /opt/outgate/src/outgate/
COPY sidecar/ /opt/outgate/src/
COPY cli/outgate_cli/__init__.py cli/outgate_cli/main.py /opt/outgate/src/outgate_cli/
COPY cli/outgate_cli/commands/__init__.py cli/outgate_cli/commands/capture.py cli/outgate_cli/commands/doctor.py \
     cli/outgate_cli/commands/sidecar.py /opt/outgate/src/outgate_cli/commands/
COPY cli/outgate_cli/doctor/__init__.py cli/outgate_cli/doctor/in_container.py /opt/outgate/src/outgate_cli/doctor/
# The root file system is read-only in a pod, so bytecode cannot be written later.
RUN chmod -R a+rX /opt/outgate/src && /opt/outgate/bin/python3 -m compileall -q /opt/outgate/src
USER 65532:65532

FROM sidecar-packages
COPY requirements/runtime.txt /tmp/
RUN /opt/outgate/bin/python3 -m ensurepip --default-pip >/dev/null \
 && /opt/outgate/bin/pip install --quiet --no-cache-dir --disable-pip-version-check --require-hashes -r /tmp/runtime.txt \
 && rm /tmp/runtime.txt
COPY core/ sidecar/ operator/ review/ cli/ /opt/outgate/src/
RUN chmod -R a+rX /opt/outgate/src && /opt/outgate/bin/python3 -m compileall -q /opt/outgate/src
USER 65532:65532
