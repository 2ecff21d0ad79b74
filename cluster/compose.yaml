# Three servers, their balancer and two agents, on one machine. See README.md.

x-allot: &allot
  image: ${ALLOT_IMAGE:-allot}
  restart: unless-stopped

x-server: &server
  <<: *allot
  environment:
    ALLOT_LISTEN: 0.0.0.0:7340
    ALLOT_PEER_LISTEN: 0.0.0.0:7341
    ALLOT_CERT: /etc/allot/servers.pem
    ALLOT_KEY: /etc/allot/servers.key
    ALLOT_PEER_CA: /etc/allot/ca.pem
  stop_grace_period: 30s
  depends_on:
    certs:
      condition: service_completed_successfully

x-agent: &agent
  <<: *allot
  environment:
    ALLOT_CONFIG: /etc/allot/client.toml
  depends_on:
    init:
      condition: service_completed_successfully
    balancer:
      condition: service_started

services:
  # One certificate for all three servers, since they share a machine and a volume anyway.
  certs:
    <<: *allot
    restart: "no"
    command: cluster certs --dir /etc/allot servers,s1,s2,s3,balancer,127.0.0.1
    volumes: ["certs:/etc/allot"]

  s1:
    <<: *server
    command: server --name s1 --advertise s1:7340 --peer-advertise s1:7341
    volumes: ["s1:/var/lib/allot", "certs:/etc/allot:ro"]
  s2:
    <<: *server
    command: server --name s2 --advertise s2:7340 --peer-advertise s2:7341
    volumes: ["s2:/var/lib/allot", "certs:/etc/allot:ro"]
  s3:
    <<: *server
    command: server --name s3 --advertise s3:7340 --peer-advertise s3:7341
    volumes: ["s3:/var/lib/allot", "certs:/etc/allot:ro"]

  balancer:
    image: ${HAPROXY_IMAGE:-haproxy:lts}
    restart: unless-stopped
    command: haproxy -db -f /etc/haproxy.cfg
    # The official image's signal would wait for the agents to hang up.
    stop_signal: SIGINT
    environment:
      ALLOT_BALANCER: ":7340"
      ALLOT_S1: s1:7340
      ALLOT_S2: s2:7340
      ALLOT_S3: s3:7340
      ALLOT_FOLLOW_DNS: "yes"
    volumes: ["./haproxy.cfg:/etc/haproxy.cfg:ro"]
    ports: ["127.0.0.1:${ALLOT_PORT:-7340}:7340"]
    depends_on: [s1, s2, s3]

  # Initialises the cluster once, and leaves the admin's token for the agents. The proof is ca.key, beside --ca.
  init:
    <<: *allot
    restart: "no"
    entrypoint:
      - sh
      - -ec
      - |
        [ ! -s /etc/allot/client.toml ] || exit 0
        cat /var/lib/allot/ca.pem > /etc/allot/ca.pem
        token=$$(allot cluster init --ca /var/lib/allot/ca.pem --user admin s1:7340 s2:7340 s3:7340)
        printf 'servers = ["balancer:7340"]\nca = "ca.pem"\ntoken = "%s"\n' "$$token" > /etc/allot/client.toml
    volumes: ["client:/etc/allot", "certs:/var/lib/allot:ro"]
    depends_on: [s1, s2, s3]

  n1:
    <<: *agent
    command: agent --name n1
    volumes: ["n1:/var/lib/allot", "client:/etc/allot:ro"]
  n2:
    <<: *agent
    command: agent --name n2
    volumes: ["n2:/var/lib/allot", "client:/etc/allot:ro"]

volumes:
  s1:
  s2:
  s3:
  n1:
  n2:
  certs:
  client:
