import yaml

from tests.deploy.daemons import DEPLOY_DIRECTORY, run_program

CHART = DEPLOY_DIRECTORY / "helm" / "thunkd"

FULL_VALUES = [
    "--set=tls.secretName=tls,tokens.secretName=tokens",
    "--set=cache.remoteUrl=s3://thunkd/chart,cache.remoteSecretName=remote,cache.credentialsSecretName=cloud",
    "--set=bundle.claimName=models,bundle.publicKeySecretName=public,bundle.noCompile=true",
    "--set=prebuild.enabled=true,prebuild.signingKeySecretName=private,prebuild.targets={sm_90,host}",
    "--set=autoscaling.enabled=true,monitoring.serviceMonitor=true,monitoring.labels.release=prometheus",
    f"--set-file=monitoring.rules={DEPLOY_DIRECTORY / 'monitoring' / 'alerts.yml'}",
    f"--set-file=monitoring.dashboard={DEPLOY_DIRECTORY / 'monitoring' / 'dashboard.json'}",
]
"""Values that turn on every part of the chart."""


def render_chart(*values):
    return [
        item for item in yaml.safe_load_all(run_program("helm", "template", "models", CHART, *values).stdout) if item
    ]
