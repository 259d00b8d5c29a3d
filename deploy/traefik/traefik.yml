# A gRPC proxy for servers on a private network: run `traefik --configFile=traefik.yml` in this directory.
global:
  checkNewVersion: false
  sendAnonymousUsage: false
entryPoints:
  grpc:
    address: 127.0.0.1:7000
    transport:
      respondingTimeouts:
        readTimeout: 0 # a session is one long request, which the default would close after a minute
providers:
  file:
    filename: routes.yml
