# From the repository's root:
#   docker build -f deploy/Dockerfile -t tenure .
# Or around a binary that you have, where DIR holds `tenure`:
#   docker build -f deploy/Dockerfile -t tenure --target prebuilt DIR

# The base needs glibc, as new as the one that the binary was built with, and libgcc. It needs no shell.
ARG BASE_IMAGE=gcr.io/distroless/cc-debian12
ARG BUILD_IMAGE=docker.io/library/rust:1.95-bookworm

# Without a shell, this is the way to make a folder that another user can be given.
FROM ${BASE_IMAGE} AS folder
WORKDIR /empty

FROM ${BASE_IMAGE} AS runtime
COPY --from=folder --chown=65532:65532 /empty /var/lib/tenure
# A folder of its own, as a volume's root may belong to another user.
ENV PATH=/usr/local/bin:/usr/bin:/bin TENURE_DIR=/var/lib/tenure/data
USER 65532:65532
EXPOSE 7420
HEALTHCHECK --interval=5s --timeout=3s --retries=3 --start-period=1m CMD ["tenure", "ready"]
ENTRYPOINT ["tenure"]
CMD ["serve"]

# This comes before the compiling stage, as Docker's older builder runs every stage up to its target.
FROM runtime AS prebuilt
COPY tenure /usr/local/bin/tenure

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
RUN CARGO_PROFILE_RELEASE_STRIP=symbols cargo build --release --locked --bin tenure

FROM runtime
COPY --from=build /src/target/release/tenure /usr/local/bin/tenure
