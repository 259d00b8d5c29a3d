http:
  routers:
    thunkd:
      entryPoints: [grpc]
      rule: PathPrefix(`/`)
      service: thunkd
  services:
    thunkd:
      loadBalancer:
        servers:
          - url: h2c://server-1:7070
          - url: h2c://server-2:7070
        healthCheck:
          mode: grpc
          scheme: h2c
          interval: 1s
          timeout: 5s
