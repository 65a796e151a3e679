# OpenSSH and PostgreSQL, for the tests in this directory.
ARG BASE=python:3.14-slim-bookworm
FROM ${BASE}
RUN mkdir -p /etc/postgresql-common /run/sshd /usr/share/man/man1 /usr/share/man/man7 \
 && echo 'create_main_cluster = false' >/etc/postgresql-common/createcluster.conf \
 && apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -qq -o Dpkg::Options::=--force-confold --no-install-recommends \
      curl openssh-client openssh-server postgresql-15 >/dev/null \
 && rm -r /var/lib/apt/lists /usr/lib/*/libLLVM* /usr/lib/*/libz3* /usr/lib/postgresql/15/lib/bitcode \
 && useradd --create-home --password '*' deploy
ENV PATH=/usr/lib/postgresql/15/bin:$PATH
