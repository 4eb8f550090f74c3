"""What the manifests hand to specserve is what it takes."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from specserve.cli import app
from specserve.deploy.deploy_file import read_deploy_file
from specserve.server import lifecycle

DEPLOY = Path(__file__).parents[2] / "deploy"


def by_kind(text):
    return {document["kind"]: document for document in yaml.safe_load_all(text)}


@pytest.mark.skipif(not shutil.which("helm"), reason="needs helm on PATH")
def test_the_chart_renders_a_command_that_starts(tmp_path, monkeypatch):
    chart = DEPLOY / "helm/specserve"
    extras = "keda.enabled=true,serviceMonitor.enabled=true,apiKeySecret=k,cacheClaim=c"
    subprocess.run(["helm", "lint", "--strict", chart], check=True)
    made = by_kind(subprocess.check_output(["helm", "template", "llm", chart, "--set", extras]))
    assert made.keys() == {"ConfigMap", "Service", "Deployment", "ScaledObject", "ServiceMonitor"}
    (config := tmp_path / "serve.yaml").write_text(made["ConfigMap"]["data"]["serve.yaml"])
    (container,), received = made["Deployment"]["spec"]["template"]["spec"]["containers"], []
    monkeypatch.setattr(lifecycle, "serve", lambda *configs: received.extend(configs))
    CliRunner().invoke(app, [str(config) if word.endswith(config.name) else word for word in container["args"]])
    assert (received[1].port, received[1].shutdown_timeout) == (container["ports"][0]["containerPort"], 60)


@pytest.mark.skipif(not shutil.which("helm"), reason="needs helm on PATH")
@pytest.mark.parametrize(
    ("values", "secrets"),
    [
        ("replicas=1", {}),
        ("hfTokenSecret=hub", {"HF_TOKEN": ("hub", "token")}),
        (
            "hfTokenSecret=s,hfTokenKey=hf,apiKeySecret=k",
            {"HF_TOKEN": ("s", "hf"), "SPECSERVE_API_KEY": ("k", "api-key")},
        ),
    ],
)
def test_the_pod_gets_its_secrets_and_shared_memory(values, secrets):
    made = by_kind(subprocess.check_output(["helm", "template", "llm", DEPLOY / "helm/specserve", "--set", values]))
    pod = made["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    references = {one["name"]: one["valueFrom"]["secretKeyRef"] for one in container.get("env", ())}
    assert {name: (one["name"], one["key"]) for name, one in references.items()} == secrets
    (mounted,) = [mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == "/dev/shm"]
    assert {"name": mounted, "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}} in pod["volumes"]


@pytest.mark.skipif(not shutil.which("helm"), reason="needs helm on PATH")
@pytest.mark.parametrize(
    ("values", "scheme"),
    [
        ("replicas=1", "HTTP"),
        ("tlsSecret=cert", "HTTPS"),
        ("config.ssl-certfile=/cache/a.pem", "HTTPS"),
        ("config.ssl_certfile=/cache/a.pem", "HTTPS"),
    ],
)
def test_the_probes_and_prometheus_speak_what_the_server_does(values, scheme):
    command = ["helm", "template", "llm", DEPLOY / "helm/specserve", "--set", f"serviceMonitor.enabled=true,{values}"]
    made = by_kind(subprocess.check_output(command))
    pod = made["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert {container[f"{kind}Probe"]["httpGet"]["scheme"] for kind in ("startup", "readiness", "liveness")} == {scheme}
    assert made["ServiceMonitor"]["spec"]["endpoints"][0].get("scheme", "http") == scheme.lower()
    if "tlsSecret" in values:
        (folder,) = [mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == "tls"]
        assert container["args"][-4:] == ["--ssl-certfile", f"{folder}/tls.crt", "--ssl-keyfile", f"{folder}/tls.key"]
        assert {"name": "tls", "secret": {"secretName": "cert"}} in pod["volumes"]
    refused = subprocess.run([*command, "--set", "config.ssl-cert-reqs=2"], capture_output=True, text=True, check=False)
    assert refused.returncode and "probes have no client certificate" in refused.stderr


def test_the_deploy_file_of_the_ray_cluster_is_valid(tmp_path):
    made = by_kind((DEPLOY / "kuberay/specserve.yaml").read_text())
    (path := tmp_path / "deploy.yaml").write_text(made["ConfigMap"]["data"]["deploy.yaml"])
    (entry,), _ = read_deploy_file(str(path), {})
    assert entry.autoscaling.most < made["RayCluster"]["spec"]["workerGroupSpecs"][0]["maxReplicas"]
