# This file has not been built with a container engine.
FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/estorno /usr/local/bin/
USER 65532
WORKDIR /etc/estorno
EXPOSE 7070
ENTRYPOINT ["estorno"]
CMD ["run"]
