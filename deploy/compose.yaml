# Three secured nodes on one Docker host. docs/deploy.md has the steps.

x-confined: &confined
  image: ${TENURE_IMAGE:-tenure}
  # The name is not ours on any registry.
  pull_policy: never
  read_only: true
  # The group that may read the mounted keys.
  group_add: ["${FILES_GROUP:?write .env as docs/deploy.md says}"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    TENURE_CONFIG: /etc/tenure/tenure.toml

x-node: &node
  <<: *confined
  restart: unless-stopped
  healthcheck:
    test: [CMD, tenure, ready]
    interval: 2s
    timeout: 3s
    retries: 3
    start_period: 1m
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

services:
  tenure-1:
    <<: *node
    ports: ["127.0.0.1:${NODE_1_PORT-7421}:7420"]
    volumes:
      - ./tenure-cluster/node-1:/etc/tenure:ro
      - data-1:/var/lib/tenure

  tenure-2:
    <<: *node
    ports: ["127.0.0.1:${NODE_2_PORT-7422}:7420"]
    volumes:
      - ./tenure-cluster/node-2:/etc/tenure:ro
      - data-2:/var/lib/tenure

  tenure-3:
    <<: *node
    ports: ["127.0.0.1:${NODE_3_PORT-7423}:7420"]
    volumes:
      - ./tenure-cluster/node-3:/etc/tenure:ro
      - data-3:/var/lib/tenure

  # The command line, with the client's credentials: docker compose run --rm client status
  client:
    <<: *confined
    profiles: [tools]
    command: [status]
    healthcheck: {disable: true}
    volumes:
      - ./tenure-cluster/clients/client:/etc/tenure:ro

volumes:
  data-1:
  data-2:
  data-3:
