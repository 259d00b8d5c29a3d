"""The Helm chart, against a real kube-apiserver. No kubelet runs, so no pod does."""

import json
import os

import pytest
import yaml

from tests.deploy.charts import CHART, FULL_VALUES, render_chart
from tests.deploy.credentials import write_certificate
from tests.deploy.daemons import LOOPBACK, fetch_url, find_free_port, run_daemon, run_program

TOKEN = "test-administrator"


def make_custom_resource_definition(kind):
    """Returns a schemaless stub of the Prometheus operator's CustomResourceDefinition for `kind`."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Runs kubectl or helm against the server, in a namespace that enforces the restricted pod security level."""
    directory = tmp_path_factory.mktemp("kubernetes")
    etcd, peer = (f"http://{LOOPBACK}:{find_free_port()}" for _ in range(2))
    port = find_free_port()
    certificate, key = write_certificate(directory)
    (directory / "tokens.csv").write_text(f"{TOKEN},admin,1,system:masters\n")
    server = f"https://{LOOPBACK}:{port}"
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority": str(certificate)}}],
        "users": [{"name": "test", "user": {"token": TOKEN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "fleet"}}],
        "current-context": "test",
    }
    (directory / "kubeconfig").touch(0o600)
    (directory / "kubeconfig").write_text(json.dumps(config))
    etcd_flags = [
        f"--listen-client-urls={etcd}",
        f"--advertise-client-urls={etcd}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    apiserver_flags = [
        f"--etcd-servers={etcd}",
        f"--bind-address={LOOPBACK}",
        f"--advertise-address={LOOPBACK}",
        f"--secure-port={port}",
        "--endpoint-reconciler-type=none",  # it would refuse to publish a loopback address
        f"--tls-cert-file={certificate}",
        f"--tls-private-key-file={key}",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        f"--service-account-issuer={server}",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]

    def run_client(name, *arguments, **options):
        environment = {"HOME": str(directory), "KUBECONFIG": str(directory / "kubeconfig"), "PATH": os.environ["PATH"]}
        return run_program(name, *arguments, env=environment, **options)

    def is_ready():
        return fetch_url(f"{server}/readyz", headers={"Authorization": f"Bearer {TOKEN}"}, ca=certificate)

    with (
        run_daemon(directory, "etcd", *etcd_flags, ready=lambda: fetch_url(f"{etcd}/health")),
        run_daemon(directory, "kube-apiserver", *apiserver_flags, ready=is_ready),
    ):
        security = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "fleet", "labels": security}}
        setup = [
            namespace,
            make_custom_resource_definition("ServiceMonitor"),
            make_custom_resource_definition("PrometheusRule"),
        ]
        run_client("kubectl", "apply", "--filename=-", input=yaml.dump_all(setup))
        run_client("kubectl", "wait", "--for=condition=Established", "customresourcedefinitions", "--all")
        yield run_client


@pytest.mark.parametrize(
    "values",
    [
        FULL_VALUES,
        ["--set=insecure=true,gpus=0,image.tag=7"],
        ["--set=tls.secretName=tls,tls.clientCertificates=true,serviceAccountName=fleet,runtimeClassName=nvidia"],
    ],
    ids=["full", "insecure", "client-certificates"],
)
def test_the_apiserver_accepts_every_object_without_a_warning(cluster, values):
    run_program("helm", "lint", "--strict", CHART, *values)
    flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    cluster("kubectl", "create", *flags, "--filename=-", input=yaml.dump_all(render_chart(*values)))


def test_the_apiserver_rejects_an_unknown_field(cluster):
    misspelt = yaml.dump_all(render_chart(*FULL_VALUES)).replace("readinessProbe", "readinesProbe")
    process = cluster("kubectl", "create", "--dry-run=server", "--filename=-", input=misspelt, check=False)
    assert "unknown field" in process.stderr


def test_a_release_installs_and_upgrades_and_its_selectors_match(cluster):
    cluster("helm", "install", "models", CHART, "--no-hooks", *FULL_VALUES)
    cluster("helm", "upgrade", "models", CHART, "--no-hooks", *FULL_VALUES, "--set=gpus=2")
    kinds = "deployments,services,horizontalpodautoscalers,poddisruptionbudgets,servicemonitors,prometheusrules"
    items = json.loads(cluster("kubectl", "get", kinds, "--output=json").stdout)["items"]
    spec = {(item["kind"], item["metadata"]["name"]): item["spec"] for item in items}

    pod = spec["Deployment", "models-thunkd"]["template"]
    assert pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "2"
    assert pod["metadata"]["annotations"]["thunkd/revision"] == "2"
    job = next(item for item in render_chart(*FULL_VALUES) if item["kind"] == "Job")["spec"]["template"]
    for selector in (
        spec["Service", "models-thunkd"]["selector"],
        spec["Service", "models-thunkd-metrics"]["selector"],
        spec["PodDisruptionBudget", "models-thunkd"]["selector"]["matchLabels"],
    ):
        assert selector.items() <= pod["metadata"]["labels"].items()
        assert not selector.items() <= job["metadata"]["labels"].items()

    autoscaler = spec["HorizontalPodAutoscaler", "models-thunkd"]
    assert ("Deployment", autoscaler["scaleTargetRef"]["name"]) in spec
    assert autoscaler["metrics"][0]["pods"]["metric"]["name"] == "thunkd_queue_depth"
    monitor = spec["ServiceMonitor", "models-thunkd"]
    selector = ",".join(map("=".join, monitor["selector"]["matchLabels"].items()))
    ports = cluster("kubectl", "get", "services", f"--selector={selector}", "--output=jsonpath={..ports[*].name}")
    assert ports.stdout.split().count(monitor["endpoints"][0]["port"]) == 1
    assert spec["PrometheusRule", "models-thunkd"]["groups"][0]["rules"]


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ("gpus=1", "set tls.secretName"),
        ("tls.secretName=tls", "tokens.secretName or tls.clientCertificates"),
        ("insecure=true,cache.remoteUrl=s3://bucket", "needs cache.remoteSecretName"),
        ("insecure=true,prebuild.enabled=true", "needs bundle.claimName"),
    ],
)
def test_unsafe_or_incomplete_values_are_rejected(values, reason):
    assert reason in run_program("helm", "template", CHART, f"--set={values}", check=False).stderr
