apiVersion: v2
name: thunkd
description: A service that compiles XLA HLO to GPU thunks, caches the executables and runs them
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
