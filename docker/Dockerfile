# Slurm from one Debian release, with the suite on top. docker/build picks the arguments.
# What changes least comes first, so that an edit to the source rebuilds one small layer.
ARG BASE=debian:stable-slim

FROM ${BASE}
ENV LANG=C.UTF-8
# A mirror of Debian's testing release is often past its index's date.
RUN printf '%s\n' 'Acquire::Check-Valid-Until "false";' 'Acquire::Languages "none";' \
        'APT::Install-Recommends "false";' 'DPkg::Options:: "--force-unsafe-io";' \
        > /etc/apt/apt.conf.d/90slurm-atf \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y \
        mariadb-client-core mariadb-server-core mount munge procps python3-venv \
        slurm-client slurmctld slurmd slurmdbd systemd-standalone-sysusers \
        # From 23.11 on.
        $(apt-cache search --names-only '^sackd$' | cut -d ' ' -f 1) \
    # The package makes a key as it is installed. Ours is made when a cluster starts.
    && rm -rf /etc/munge/munge.key /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
    && useradd --system mysql \
    && useradd --create-home --uid 1000 --shell /bin/bash tester \
    && install -d -o tester -g tester /src /results
# Testing moves on. An image must not pass for a Slurm that it does not hold.
ARG SLURM
ENV ATF_IMAGE_VERSION=${SLURM}
RUN slurmd -V | grep -F " ${SLURM}." \
    || { echo "This Debian release has $(slurmd -V), not ${SLURM}."; exit 1; }

ARG PIP_INDEX_URL
ENV PATH=/opt/venv/bin:${PATH}
WORKDIR /src
COPY pyproject.toml ./
# All that the tests import, which is every extra less the linters. The editable install needs
# no source yet, only its outline.
RUN python3 -m venv /opt/venv \
    && python -c 'import tomllib; \
extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; \
print(*sum(extras.values(), []), sep="\n")' | grep -Ev '^(mypy|ruff|types-)' > /tmp/extras \
    && mkdir atf testsuite && touch README.md atf/__init__.py \
    && pip install --no-cache-dir --disable-pip-version-check -r /tmp/extras -e . \
    # pytest keeps its own byte code of its plugins there, or else compiles them at every start.
    && find /opt/venv -name __pycache__ -exec chown tester {} + \
    && rm -r atf testsuite README.md pyproject.toml /tmp/extras
COPY --chown=tester:tester . .
