FROM rust:1.95-slim-bookworm AS build
# librdkafka is compiled from source.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libssl-dev make pkg-config python3 zlib1g-dev
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --release --locked --package tidemark \
    && install -D target/release/tidemark /out/usr/local/bin/tidemark \
    && install -D -m 644 LICENSE /out/usr/share/doc/tidemark/LICENSE \
    && python3 scripts/notices.py >/out/usr/share/doc/tidemark/THIRD-PARTY-NOTICES

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libssl3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --user-group --no-create-home --no-log-init --shell /usr/sbin/nologin tidemark
COPY --from=build /out/ /
LABEL org.opencontainers.image.title=tidemark org.opencontainers.image.licenses=Apache-2.0
# By number, so that Kubernetes can tell that it is not root.
USER 65532:65532
ENV TIDEMARK_CONFIG=/etc/tidemark/tidemark.toml TIDEMARK_LISTEN=0.0.0.0:9464 TIDEMARK_SEARCH_LISTEN=0.0.0.0:9465
EXPOSE 9464 9465
ENTRYPOINT ["tidemark"]
CMD ["run"]
